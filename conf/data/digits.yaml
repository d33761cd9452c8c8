name: digits
size: 24 # the 8 x 8 originals have too few patches for a histogram
