"""A tiny Qwen3 that has learnt to think, call one tool, and repeat its answer, in Qwen3's own chat format."""

import functools
import random
import zlib
from contextlib import suppress
from pathlib import Path

import tokenizers
import torch
import transformers

from tests import ROOT

CODES = {"red": "3", "blue": "7"}
_CALL = ['{"name": "lookup", ', '"arguments": {"colour": "', '"}}']
_WORDS = ["system", "user", "assistant", "Look up ", "I will ask.", "The code is ", *CODES, *_CALL]


def lookup(colour: str) -> str:
    """Finds a colour's code.

    Args:
        colour: The colour.
    """
    return CODES[colour]


TOOLS = [SCHEMA := transformers.utils.get_json_schema(lookup)]


def reports_a_three(completions, **_):
    return [float("3" in episode[-1]["content"]) for episode in completions]


def question(colour):
    return [{"role": "user", "content": f"Look up {colour}"}]


def agent_tokenizer():
    from trl.chat_template_utils import qwen3_chat_template

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=qwen3_chat_template,
    )
    lines = words.apply_chat_template(question("red"), TOOLS, tokenize=False).splitlines()
    marks = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]
    words.add_tokens([*marks, *_WORDS, *(line for line in lines if line.endswith((".", ":")))])
    return words


def untrained(words, spread=0.02):
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=1024,
        initializer_range=spread,
        eos_token_id=words.eos_token_id,
    )
    return transformers.Qwen3ForCausalLM(config).eval()


@functools.cache
def agent_folder():
    """It takes some seconds to train, so it is kept in build/."""
    folder = ROOT / "build" / f"agent-{zlib.crc32(Path(__file__).read_bytes()):08x}"
    if not folder.exists():
        words, scratch = agent_tokenizer(), folder.with_suffix(f".{random.SystemRandom().getrandbits(32)}")
        for part in (_trained(words), words):
            part.save_pretrained(scratch)
        with suppress(OSError):  # another process was quicker
            scratch.rename(folder)
    return folder


def _trained(words):
    model, dice, steps = untrained(words), random.Random(0), 260
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    preamble = words.apply_chat_template(question("red"), TOOLS, tokenize=False).split("<|im_start|>user")[0]
    preamble, turn = words.encode(preamble), "<|im_end|>\n<|im_start|>"
    for step in range(steps):
        # Clients describe the tool in their own ways, so that part has any length.
        length = dice.randrange(500 if step > 200 else 40)
        rows = []
        for colour in [*CODES] * 2:
            code, start = dice.choice([*CODES.values()]), dice.randrange(len(preamble))
            texts = [
                f"<|im_start|>user\nLook up {colour}{turn}assistant\n",
                "<think>\nI will ask.\n</think>\n\n",
                f"<tool_call>\n{_CALL[0]}{_CALL[1]}{colour}{_CALL[2]}\n</tool_call>{turn}",
                f"user\n<tool_response>\n{code}\n</tool_response>{turn}assistant\n",
                f"The code is {code}<|im_end|>",
            ]
            rows.append((preamble * 4)[start : start + length] + words.encode("".join(texts)))
        ids = torch.tensor(rows)
        model(
            input_ids=ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < length + 5, -100)
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model
