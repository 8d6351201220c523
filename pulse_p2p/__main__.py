"""The `pulse` command. It imports next to nothing itself, so that an early Ctrl-C shows no traceback."""

import gc
import signal


def main() -> None:
    if signal.getsignal(signal.SIGINT) == signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()  # what the imports make is never garbage, and searching it takes a tenth of `pulse --help`
    from pulse_p2p.cli.main import main as run

    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 100)  # or importing torch later brings a second of full passes
    gc.enable()
    run()


if __name__ == "__main__":
    main()
