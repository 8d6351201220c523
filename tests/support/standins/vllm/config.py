from contextlib import nullcontext

set_current_vllm_config = nullcontext
