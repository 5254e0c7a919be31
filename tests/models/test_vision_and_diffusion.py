"""Models of diffusers and timm call torch's function, so `patch()` reaches them."""

import diffusers
import pytest
import timm
import torch

import sdpa_dispatch as sd
from models.families import gradients


def diffusion_transformer():
    model = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=1, cross_attention_dim=32, caption_channels=12,
        sample_size=8, use_additional_conditions=False,
    )  # fmt: skip
    latents, text, steps = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 12), torch.tensor([3, 500])
    is_token = torch.arange(7) < torch.tensor([[7], [3]])
    return model, lambda: model(latents, text, steps, encoder_attention_mask=is_token).sample


def joint_transformer():
    """Flux goes through diffusers' own choice of backend, whose default is torch's function."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=12, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    inputs = torch.randn(2, 16, 4), torch.randn(2, 7, 12), torch.randn(2, 8), torch.rand(2)
    positions = torch.rand(16, 3), torch.zeros(7, 3)
    return model, lambda: model(*inputs, *positions).sample


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, cross_attention_dim=12,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), attention_head_dim=2,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    latents, text = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 12)
    return model, lambda: model(latents, 10, text).sample


def vit():
    model = timm.create_model("vit_tiny_patch16_224", img_size=48, embed_dim=48, depth=2, num_classes=5)
    images = torch.randn(2, 3, 48, 48)
    return model, lambda: model(images)


def swin():
    """Its masks are a learnt bias, plus a pattern for the shifted windows."""
    timm.layers.set_fused_attn(True, experimental=True)
    try:
        sizes = {"img_size": 32, "window_size": 4, "embed_dim": 24, "depths": (2,), "num_heads": (3,)}
        model = timm.create_model("swin_tiny_patch4_window7_224", **sizes, num_classes=5)
    finally:
        timm.layers.set_fused_attn(True)
    images = torch.randn(2, 3, 32, 32)
    return model, lambda: model(images)


@pytest.mark.parametrize(
    ("build", "attention_calls", "masked"),
    [(diffusion_transformer, 2, 1), (joint_transformer, 2, 0), (unet, 8, 0), (vit, 2, 0), (swin, 2, 2)],
)
def test_outputs_and_gradients_under_patch(build, attention_calls, masked):
    model, forward = build()
    model.eval()

    def results():
        output = forward()
        return output.detach(), gradients(model, output.square().mean())

    expected = results()
    with sd.patch(), sd.record() as calls:
        got = results()
    torch.testing.assert_close(got, expected)
    with sd.patch():  # Outside `record`, the first of these fills the fast cache and the second reads it.
        for _ in range(2):
            torch.testing.assert_close(results(), expected)
    assert [call.backend.value for call in calls] == ["cpu"] * attention_calls
    assert sum(call.spec.mask is not None for call in calls) == masked
