"""What in a model runs on this package's kernels, what does not, and why."""

from torch import nn

from torch_miconv.rewrite.conversion import EXCLUDED, is_converted, is_convolution, obstacle, require_module


def report(model: nn.Module) -> str:
    """Describe the present state of `model`, one line for each convolution."""
    require_module(model)
    convs = {name: module for name, module in model.named_modules() if is_convolution(module)}
    lines = [f"{sum(map(is_converted, convs.values()))} of {len(convs)} convolutions converted"]
    for name, conv in convs.items():
        why = "excluded" if EXCLUDED in vars(conv) else obstacle(conv) or "convert has not seen it"
        lines.append(f"{name}: " + ("converted" if is_converted(conv) else f"stock: {why}"))
    return "\n".join(lines)
