name: KMNIST
