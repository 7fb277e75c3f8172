"""mini-swe-agent, run by its own Python: mini_driver.py SETTINGS_AS_JSON.

Its agent, prompts and model client are as published. Only the place where commands run differs:
each goes out as a line of JSON, and the suite answers with what its sandbox printed.
"""

import json
import os
import sys

pipe = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # so that nothing a library prints is taken for a command

from minisweagent.agents.default import DefaultAgent  # noqa: E402
from minisweagent.config import get_config_from_spec  # noqa: E402
from minisweagent.environments.local import LocalEnvironment  # noqa: E402
from minisweagent.models import get_model  # noqa: E402
from minisweagent.utils.serialize import recursive_merge  # noqa: E402


class Relayed(LocalEnvironment):
    def execute(self, action, cwd="", *, timeout=None):
        asked = {"command": action["command"], "env": self.config.env}
        print(json.dumps({**asked, "seconds": self.config.timeout}), file=pipe)
        output = json.loads(sys.stdin.readline())
        self._check_finished(output)
        return output


given = json.loads(sys.argv[1])
config = recursive_merge(get_config_from_spec(given["base"]), given["config"])
model, environment = get_model(config=config["model"]), Relayed(**config["environment"])
DefaultAgent(model, environment, **config["agent"]).run(given["prompt"])
