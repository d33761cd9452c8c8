method: mask
