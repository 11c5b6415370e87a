"""Find the parts of a model that are sharded, recomputed and compiled one by one."""

from torch import nn

MOST_KINDS = 4  # torch.compile gives up on a function after eight versions, and a kind may need two


def in_module_lists(model: nn.Module) -> list[nn.Module]:
    """The layers of a transformer."""
    if isinstance(model, nn.ModuleList):
        return [block for block in model if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    return [block for child in model.children() for block in in_module_lists(child)]


def in_stages(model: nn.Module) -> list[nn.Module]:
    """The blocks of a vision model, such as a ResNet's bottlenecks, which are in nested lists."""
    children, found = list(model.children()), []
    # timm's RegNet keeps a stage's blocks as plain attributes.
    is_list = isinstance(model, nn.Sequential | nn.ModuleList) or type(model).__name__ == "RegStage"
    for child in children:
        inner = in_stages(child)
        has_own_forward = type(child).forward not in (nn.Module.forward, nn.Sequential.forward)
        is_block = is_list and has_own_forward and any(map(size, child.children()))
        # A child with most of its weights in inner blocks is a stage, so we take those blocks instead.
        found += [child] if is_block and 2 * sum(map(size, inner)) <= size(child) else inner
    return found


def size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def are_alike(blocks: list[nn.Module]) -> bool:
    """Whether the blocks are so alike that a few compiled graphs serve them all."""
    kinds = {(type(block), *(weight.shape for weight in block.parameters())) for block in blocks}
    return len(kinds) <= MOST_KINDS
