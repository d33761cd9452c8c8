"""The layers of a stacked auto-encoder."""

from torch import nn

from som_torch.checks import check_count, check_option

ACTIVATIONS = {"sigmoid": nn.Sigmoid, "relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}


def dense_layer(in_features: int, width: int, activation: str) -> nn.Sequential:
    check_option("activation", activation, ACTIVATIONS)
    linear = nn.Linear(check_count("in_features", in_features), check_count("width", width))
    # A sigmoid's slope at 0 is a quarter, which four times the usual range makes up for.
    nn.init.xavier_uniform_(linear.weight, gain=4.0 if activation == "sigmoid" else 1.0)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(linear, ACTIVATIONS[activation]())
