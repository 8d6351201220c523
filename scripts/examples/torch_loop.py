"""RL in plain torch. Volunteers generate the next step's rollouts while the trainer learns from these."""

import argparse
import random
import re
from concurrent.futures import Future

import torch
import transformers

import pulse_p2p

PROMPTS, GROUP, STALENESS = 2, 8, 1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--max-tokens", type=int, default=5, help="a rollout also ends with its line")
parser.add_argument("--span-versions", action="store_true", help="rollouts go on across updates")
parser.add_argument("--home", default="trainer-home")
parser.add_argument("--listen")
options = parser.parse_args()

model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.0)


def ask(publisher: pulse_p2p.Publisher) -> tuple[list[int], Future[list[pulse_p2p.Rollout]]]:
    pairs = [(random.randrange(2, 30), random.randrange(2, 30)) for _ in range(PROMPTS)]
    prompts = [f"The sum of {left} and {right} is" for left, right in pairs]
    # By default, rollouts are from the weights that were just published, or from later ones.
    pending = publisher.submit(
        prompts, n=GROUP, max_tokens=options.max_tokens, stop="\n", span_versions=options.span_versions
    )
    return [sum(pair) for pair in pairs for _ in range(GROUP)], pending


def learn(rollouts: list[pulse_p2p.Rollout], rewards: torch.Tensor) -> None:
    groups = rewards.view(PROMPTS, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)).flatten()
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        tokens = torch.tensor(rollout.token_ids)
        ids = torch.tensor([rollout.prompt_ids + rollout.token_ids[:-1]])
        with torch.autocast("cpu", torch.bfloat16):  # so that these are the weights that volunteers get
            logits = model(input_ids=ids, logits_to_keep=len(tokens)).logits[0]
        logprobs = logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        # The rollout is from older weights, which the ratio corrects for. The cap also limits a liar's pull.
        ratio = (logprobs.detach() - torch.tensor(rollout.logprobs)).exp().clamp(max=2.0)
        (-advantage * (ratio * logprobs).mean() / len(rollouts)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


with pulse_p2p.Publisher(options.home, options.listen, torch.bfloat16) as publisher:
    publisher.print_invite()
    publisher.publish(model, step=0)
    ahead = [ask(publisher) for _ in range(STALENESS)]
    for step in range(options.steps):
        ahead.append(ask(publisher))
        answers, pending = ahead.pop(0)
        rollouts = pending.result()
        found = (re.findall(r"[0-9]+", rollout.text)[:1] for rollout in rollouts)
        rewards = torch.tensor([float(n == [str(answer)]) for n, answer in zip(found, answers, strict=True)])
        learn(rollouts, rewards)
        publisher.publish(model, step=step + 1)
        behind = max(step - (rollout.step or 0) for rollout in rollouts)
        print(f"step {step + 1}: reward {rewards.mean():.2f}, staleness {behind}", flush=True)
