method: som
