"""A pretrained model's perplexity before and after `nvfp4.quantize_model`. It downloads the model, and needs no GPU.

    python -m benchmarks.studies.perplexity openai-community/gpt2

The default text is the language reference that comes with Python, for `help()`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from fusile import nvfp4

WINDOW = 512


def report(title, model, windows):
    loss = torch.stack([model(window, labels=window).loss for window in windows]).mean()
    size = sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())
    print(f"{title}: perplexity {loss.exp():.2f}, {size / 1e6:.0f} MB", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens (default: %(default)s)")
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else " ".join(" ".join(topics.values()).split())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    tokens = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False)
    windows = tokens.input_ids.to(device).split(WINDOW, 1)[: arguments.windows]
    report("fp32", model, windows)
    report("NVFP4", nvfp4.quantize_model(model), windows)


if __name__ == "__main__":
    main()
