name: CIFAR10
