"""What docs/recipes.md says about loops that back-propagate through a stale graph."""

import pytest
import torch
import torch.nn.functional as F

import funcgan as fg


def gradients(first, step):
    """Each player's gradient at its own update, when `first` is updated before the other's backward pass."""
    torch.manual_seed(0)
    nets = {"generator": fg.nets.mlp([3, 8, 2]).double(), "critic": fg.nets.mlp([2, 8, 1]).double()}
    fake, real = (
        nets["critic"](x) for x in (nets["generator"](torch.randn(5, 3).double()), torch.ones(5, 2).double())
    )
    losses = {
        "generator": F.softplus(-fake).mean(),
        "critic": F.softplus(fake).mean() + F.softplus(-real).mean(),
    }
    found = {}
    for name in sorted(nets, key=lambda name: name != first):
        nets[name].zero_grad()
        losses[name].backward(retain_graph=True)
        found[name] = torch.cat([param.grad.flatten() for param in nets[name].parameters()])
        with torch.no_grad():
            for param in nets[name].parameters():
                step(param)
    return found


def unseen_step(param):
    param.data.sub_(param.grad)


def test_the_old_loop_was_simultaneous_only_with_the_generator_first():
    simultaneous = gradients("generator", lambda param: None)
    torch.testing.assert_close(gradients("generator", unseen_step), simultaneous)
    assert not torch.allclose(
        gradients("critic", unseen_step)["generator"], simultaneous["generator"], rtol=0.01
    )


def test_pytorch_now_refuses_it():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients("generator", lambda param: param.sub_(param.grad))
