"""Real architectures at real widths, with random weights. Their libraries are imported only when one is built."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness.step import Model, Step


def language_model(family, batch, length, train=True, **sizes) -> Step:
    import transformers

    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)

    def run(forward, tokens):
        if train:
            return forward(input_ids=tokens, labels=tokens).loss
        return forward(input_ids=tokens, logits_to_keep=1).logits

    return Step(model, {"tokens": torch.randint(config.vocab_size, (batch, length))}, run, train)


def bert(batch, length, train) -> Step:
    import transformers

    config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = transformers.BertModel(config, add_pooling_layer=False)

    def run(forward, tokens, direction):
        states = forward(tokens).last_hidden_state
        return (states * direction).sum(-1).square().mean() if train else states

    inputs = {"tokens": torch.randint(30000, (batch, length)), "direction": torch.randn(batch, length, 768)}
    return Step(model, inputs, run, train)


def labelled_images(batch, dtype):
    images = torch.randn(batch, 3, 224, 224, dtype=dtype).contiguous(memory_format=torch.channels_last)
    return {"images": images, "labels": torch.randint(1000, (batch,))}


def resnet50(batch) -> Step:
    import transformers

    def run(forward, images, labels):
        return forward(pixel_values=images, labels=labels).loss

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return Step(model.to(memory_format=torch.channels_last), labelled_images(batch, torch.bfloat16), run)


def timm_classifier(name, batch) -> Step:
    import timm

    def run(forward, images, labels):
        return F.cross_entropy(forward(images).float(), labels)

    model = timm.create_model(name, drop_path_rate=0).to(memory_format=torch.channels_last)
    return Step(model, labelled_images(batch, torch.float32), run, autocast=True)


gpt2 = partial(language_model, "gpt2")
gemma2 = partial(language_model, "gemma2", num_hidden_layers=4, vocab_size=64000, attn_implementation="eager")
qwen3_moe = partial(language_model, "qwen3_moe", num_hidden_layers=2, num_experts=32, vocab_size=32000)
qwen3 = partial(
    language_model,
    "qwen3",
    num_hidden_layers=8,
    hidden_size=1024,
    intermediate_size=3072,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
)
llama_1b = partial(
    language_model,
    "llama",
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    tie_word_embeddings=True,
)

TRAINING = (
    Model("gpt2", partial(gpt2, 16, 1024)),
    Model("qwen3", partial(qwen3, 4, 2048)),
    Model("resnet50", partial(resnet50, 128)),
)
# These have no dropout, so that their gradients can be compared with eager's.
FLEET = (
    Model("gpt2", partial(gpt2, 8, 1024, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)),
    Model("qwen3", partial(qwen3, 2, 2048)),
    Model("llama-1b", partial(llama_1b, 2, 2048, num_hidden_layers=4)),
    Model("llama-prefill", partial(llama_1b, 4, 2048, train=False, num_hidden_layers=8)),
    Model("gemma2-softcap", partial(gemma2, 1, 2048)),
    Model("qwen3-moe", partial(qwen3_moe, 2, 2048)),
    Model("bert-train", partial(bert, 32, 512, train=True)),
    Model("bert-embed", partial(bert, 64, 256, train=False)),
    Model("vit-b", partial(timm_classifier, "vit_base_patch16_224", 64)),
    Model("swin-t", partial(timm_classifier, "swin_tiny_patch4_window7_224", 64)),
    Model("convnext-t", partial(timm_classifier, "convnext_tiny", 64)),
)
