name: FashionMNIST
