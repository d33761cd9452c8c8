name: QMNIST
