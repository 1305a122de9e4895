"""Model families at their libraries' default sizes."""

import transformers

FEW = {"num_hidden_layers": 2}
TRANSFORMERS = {
    # text
    "BertForMaskedLM": {},
    "BertForPreTraining": {},
    "BertForMultipleChoice": {},
    "RobertaForSequenceClassification": {"max_position_embeddings": 514},
    "DistilBertForQuestionAnswering": {},
    "ElectraForTokenClassification": {},
    "AlbertForMaskedLM": {},
    "DebertaV2ForMaskedLM": FEW,
    "ModernBertForMaskedLM": {},
    "LongformerForMaskedLM": {"max_position_embeddings": 4098},
    "XLNetLMHeadModel": {"n_layer": 2},
    "GPTNeoForCausalLM": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "GPT2LMHeadModel": {},
    "GPTNeoXForCausalLM": FEW,
    "OPTForCausalLM": {},
    "BloomForCausalLM": {},
    "FalconForCausalLM": FEW,
    "LlamaForCausalLM": FEW,
    "LlamaForSequenceClassification": {**FEW, "pad_token_id": 0},
    "MistralForCausalLM": FEW,
    "Qwen3ForCausalLM": FEW,
    "Gemma2ForCausalLM": FEW,
    "Phi3ForCausalLM": FEW,
    "MambaForCausalLM": {"num_hidden_layers": 1},
    # encoder-decoder
    "T5ForConditionalGeneration": {"decoder_start_token_id": 0},
    "BartForConditionalGeneration": {},
    "BartForSequenceClassification": {},
    "MarianMTModel": {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2},
    # mixture of experts
    "MixtralForCausalLM": FEW,
    "Qwen3MoeForCausalLM": FEW,
    "OlmoeForCausalLM": FEW,
    "DeepseekV3ForCausalLM": {"num_hidden_layers": 4},
    "GptOssForCausalLM": FEW,
    "SwitchTransformersForConditionalGeneration": {"decoder_start_token_id": 0},
    # vision
    "ViTForImageClassification": {},
    "SwinForImageClassification": {},
    "ConvNextForImageClassification": {},
    "Dinov2Model": {},
    "SegformerForSemanticSegmentation": {},
    "ViTMAEForPreTraining": {},
    "VideoMAEForVideoClassification": {},
    "YolosForObjectDetection": {},
    "CLIPModel": {},
    "LlavaForConditionalGeneration": {},
    # speech
    "WhisperForConditionalGeneration": {},
    "Wav2Vec2ForCTC": {},
    "HubertForSequenceClassification": {},
    "ASTForAudioClassification": {},
    "Speech2TextForConditionalGeneration": {},
}
FACTORIES = [
    "torchvision.models:resnet50",
    "torchvision.models:vgg16",
    "torchvision.models:densenet121",
    "torchvision.models:mobilenet_v3_large",
    "torchvision.models:efficientnet_b0",
    "torchvision.models:googlenet",
    "torchvision.models:regnet_y_400mf",
    "torchvision.models:vit_b_16",
    "torchvision.models:swin_t",
    "torchvision.models.video:r3d_18",
    "torchvision.models.segmentation:deeplabv3_resnet50",
    "torchvision.models.detection:fasterrcnn_resnet50_fpn",
    "torchvision.models.detection:retinanet_resnet50_fpn",
    "timm:convnext_tiny",
    "timm:vit_base_patch16_384",
    "timm:maxvit_tiny_tf_224",
    "timm:mixer_b16_224",
    "timm.models:efficientnetv2_s",
]


def config_of(name, **fields):
    model_class = getattr(transformers, name)
    return model_class.config_class(architectures=[name], **fields)
