name: Caltech101
size: 64
test_fraction: 0.3333333333
