name: MNIST
