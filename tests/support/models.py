"""A real transformers model and tokenizer, small enough to build for each test."""

import tokenizers
import torch
import transformers

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def tiny_tokenizer(end="<end>"):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate([*alphabet, end])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=end, chat_template=TEMPLATE)


def fallback_tokenizer():
    """As Llama 2's: a few pieces of text, a token for each byte, and a token that begins each prompt."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<end>", "<s>", "▁", "a", "b", "▁a", "日"]
    vocabulary = {token: number for number, token in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(left=1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<end>", chat_template="<s>" + TEMPLATE
    )


def tiny_model(*, tied=True, seed=0, layers=2, width=64, spread=0.2):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=257,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=128,
        tie_word_embeddings=tied,
        initializer_range=spread,
        bos_token_id=None,
        eos_token_id=256,
    )
    return transformers.LlamaForCausalLM(config).eval()


def train(model, seed, rate=3e-5):
    """One real optimizer step."""
    tokens = torch.randint(0, 256, (2, 16), generator=torch.Generator().manual_seed(seed))
    optimizer = torch.optim.Adam(model.parameters(), rate)
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def cold_load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(40, 60)[None]).logits


@torch.no_grad()
def spanning_logprobs(models, prompt, tokens, versions, *, keeps_cache=True):
    """Each token is drawn by `models[version]`, from a cache that the versions before it have filled."""
    found, cache = [], None
    for place, (token, version) in enumerate(zip(tokens, versions, strict=True)):
        if not keeps_cache and version != versions[place - 1]:
            cache = None
        unread = tokens[place - 1 : place] if cache else prompt + tokens[:place]
        output = models[version](input_ids=torch.tensor([unread]), cache=cache, use_cache=True)
        cache = output.past_key_values
        found.append(output.logits[0, -1].float().log_softmax(-1)[token].item())
    return found


def logprobs_of(model, prompt, tokens):
    with torch.no_grad():
        found = model(input_ids=torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return found.float().log_softmax(-1)[range(len(tokens)), tokens].tolist()


def grpo_trainer(
    swarm, model, prompts, reward, folder, peft_config=None, processor=None, tools=None, **settings
):
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    defaults = {
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
    }
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
    config = GRPOConfig(str(folder), use_cpu=True, learning_rate=1e-3, **quiet | defaults | settings)
    return GRPOTrainer(
        model,
        reward,
        config,
        prompts,
        prompts.select([0]),
        processing_class=processor or tokenizer,
        peft_config=peft_config,
        tools=tools,
        callbacks=[swarm],
        rollout_func=swarm.rollout_func,
    )
