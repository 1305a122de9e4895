"""torchvision's Faster R-CNN, whose batch is a list of images and a list of targets."""

import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN, resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.ops import FrozenBatchNorm2d

import vramgov

from .run import Run


def _model(run: Run) -> FasterRCNN:
    """As with pretrained weights, BatchNorm and the first layers are frozen."""
    if not run.is_small:
        return FasterRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), 91)
    body = ResNet(Bottleneck, [1, 3, 1, 1], norm_layer=FrozenBatchNorm2d, width_per_group=16)
    body.conv1.requires_grad_(False)
    body.layer1.requires_grad_(False)
    return FasterRCNN(
        BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [256, 512], 32),
        min_size=96,
        max_size=128,
        rpn_anchor_generator=AnchorGenerator([[16], [32], [64]], [[1.0]] * 3),
        rpn_pre_nms_top_n_train=50,
        box_head=TwoMLPHead(32 * 49, 32),
        box_predictor=FastRCNNPredictor(32, 3),
        box_batch_size_per_image=16,
    )


def faster_rcnn(run: Run) -> list[torch.nn.Module]:
    """ResNet-50 with a feature pyramid, on 12 images of 800 x 1,066."""
    with torch.device(run.device):
        model = _model(run)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.005, momentum=0.9, weight_decay=0.0005)
    if run.budget:
        vramgov.wrap(model, optimizer, run.budget)
    height, width = run.size((64, 96), (480, 640))
    for _ in run.each_step():
        images = [torch.rand(3, height, width - 4 * row).to(run.device) for row in range(12)]
        targets = [_target(1 + row % 3, height, run.device) for row in range(12)]
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [model]


def _target(count: int, side: int, device: str) -> dict[str, torch.Tensor]:
    corners = torch.rand(count, 2) * side / 4
    boxes = torch.cat([corners, corners + side / 2], dim=1)
    return {"boxes": boxes.to(device), "labels": torch.randint(1, 3, (count,)).to(device)}
