import verifiers.v1 as vf

CODES = {"red": "3", "blue": "7"}


class Codes(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def lookup(self, colour: str) -> str:
        """Finds a colour's code."""
        return CODES[colour]


if __name__ == "__main__":
    Codes.run()
