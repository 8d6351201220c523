"""Does the imports once, and forks a program for each proxy. It ends when its input does.

Arguments: what to import, and the descriptor of a listening socket.
"""

import atexit
import ctypes
import gc
import io
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import tempfile
import weakref
from contextlib import suppress
from importlib import import_module
from pathlib import Path

# Python or a library reads these variables as it starts. A program that has other values is not forked.
_READ_EARLY = {"torch": ("HOME", "LANG", "LC_", "OMP_", "PYTHONHASH", "TRITON_", "XDG_")}
_READ_EARLY["everything"] = (*_READ_EARLY["torch"], "HF_", "NUMBA_")
_UNWANTED = ("__main__", "integrations", "worker.in_", "in_vllm.frontend")


def import_torch():
    for name in ("torch._dynamo", "safetensors.torch"):
        import_module(name)


def import_everything():
    import torch
    import transformers

    import pulse_p2p
    from cuda_ops.attention import PAGE, Scoring, Sight
    from pulse_p2p.codec import warmup
    from pulse_p2p.engines.drawing import noise
    from pulse_p2p.engines.hf import cpu_attention
    from pulse_p2p.net import hivemind_api

    for module in pkgutil.walk_packages(pulse_p2p.__path__, "pulse_p2p."):
        if not any(word in module.name for word in _UNWANTED):
            import_module(module.name)
    for name in ("AutoModelForCausalLM", "AutoTokenizer", "LlamaForCausalLM"):
        getattr(transformers, name)
    for name in ("datasets", "hypothesis.strategies", "openai", "peft", "playwright.sync_api"):
        import_module(name)
    hivemind_api.load()
    warmup.encoder()
    warmup.decoder()
    # Or every worker and volunteer that starts at the same time would compile these.
    pages, first = torch.zeros(1, 1, PAGE, 2, dtype=torch.bfloat16), torch.tensor([0])
    sight = Sight(first[None].int(), first, first, first)
    cpu_attention.attend_in_place(pages[:, :, 0], pages, pages, sight, Scoring(1.0))
    noise.draw(torch.zeros(1, 2), [0], [0])


def early(environment, imports):
    folders = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    overrides = [Path(folder, name) for folder in folders for name in ("sitecustomize.py", "pulse_p2p")]
    variables = {name: value for name, value in environment.items() if name.startswith(_READ_EARLY[imports])}
    return variables, [path for path in overrides if path.exists()]


def serve(listener, imports):
    """Returns only in a fork, with the program's arguments."""
    if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
        sys.exit()
    own, proxies, notes = early(os.environ, imports), {}, {}
    gc.disable()
    globals()[f"import_{imports}"]()
    for finalizer in weakref.finalize._registry:
        finalizer.atexit = False  # or each fork would take torch's operators apart as it ends
    gc.freeze()  # or a fork's first collection would copy every page
    gc.enable()
    while True:
        ready = select.select([sys.stdin, listener, *proxies.values()], [], [], 0.01 if proxies else None)[0]
        for pid, proxy in list(proxies.items()):
            if is_abandoned := proxy in ready or sys.stdin in ready:
                os.kill(pid, signal.SIGKILL)
            has_ended, status = os.waitpid(pid, 0 if is_abandoned else os.WNOHANG)
            if has_ended:
                notes.pop(pid).unlink(missing_ok=True)  # another process may get its proxy's number
                with proxies.pop(pid), suppress(OSError):
                    proxy.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
        if sys.stdin in ready:
            sys.exit()
        if listener not in ready:
            continue
        proxy, descriptors = listener.accept()[0], []
        try:
            descriptors = socket.recv_fds(proxy, 1, 6)[1]
            with proxy.makefile("rb") as request:
                proxy_pid, arguments, environment, ignored = marshal.load(request)
        except (EOFError, OSError):  # it was killed as it asked
            environment = None
        pid = 0
        if environment and early(environment, imports) == own:
            note = Path(listener.getsockname()).with_name(str(proxy_pid))
            if not (pid := os.fork()):
                note.write_text(str(os.getpid()))
                for each in (listener, proxy, *proxies.values()):
                    each.close()
                become(descriptors, environment, ignored)
                return arguments
            proxies[pid], notes[pid] = proxy, note
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(OSError):
            proxy.sendall(b"%d\n" % pid)


def become(descriptors, environment, ignored):
    """Takes on all that a process would have inherited from the proxy."""
    *streams, network, mounts, folder = descriptors
    for kind, namespace in (("net", network), ("mnt", mounts)):
        if not os.path.samestat(os.fstat(namespace), os.stat(f"/proc/self/ns/{kind}")):
            assert ctypes.CDLL(None).setns(namespace, 0) == 0
    os.fchdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, (name, stream) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(stream, number)
        old = getattr(sys, name)
        buffering = 0 if number and old.write_through else -1
        file = os.fdopen(number, "wb" if number else "rb", buffering, closefd=False)
        by_line = number == 2 or os.isatty(number)
        new = io.TextIOWrapper(file, old.encoding, old.errors, None, by_line, old.write_through)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    for descriptor in descriptors:
        os.close(descriptor)
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    sys.path[:1] = [os.getcwd(), *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


def run(flag, target, *arguments):
    sys.argv = [flag, *arguments]
    if flag == "-u":  # for pytest's workers, which flush their own streams
        run(target, *arguments)
    elif flag == "-c":
        exec(target, {"__name__": "__main__"})
    else:
        runpy.run_module(target, run_name="__main__", alter_sys=True)


def main():
    status = 1

    @atexit.register  # first, so that it is called last
    def end():
        """Taking the modules apart would copy every page, which costs more than most programs do."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    try:
        run(*serve(socket.socket(fileno=int(sys.argv[2])), sys.argv[1]))
        status = 0
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    except KeyboardInterrupt:
        atexit.unregister(end)  # Python ends by the signal
        raise


if __name__ == "__main__":
    main()
