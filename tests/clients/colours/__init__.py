"""An environment for verifiers, with one tool. Only verifiers' own Python imports it."""

import verifiers.v1 as vf
from colours.tool import CODES, Codes


class Asking(vf.TaskData):
    code: str


class AskingConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig = vf.ToolsetConfig()


class Task(vf.Task[Asking, vf.State, AskingConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Codes(config.tools)]

    @vf.reward(weight=1.0)
    async def used_the_tool(self, trace: vf.Trace) -> float:
        has_code = any(self.data.code in str(message.content) for message in trace.tool_messages)
        return float(has_code and trace.last_reply.startswith("The code is"))


class Config(vf.TasksetConfig):
    task: AskingConfig = AskingConfig()


class Colours(vf.Taskset[Task, Config]):
    def load(self):
        return [
            Task(Asking(prompt=f"Look up {name}", code=code), self.config.task)
            for name, code in CODES.items()
        ]


__all__ = ["Colours"]
