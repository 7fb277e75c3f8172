"""Stands in for Docker in Harbor: this machine's files, plus the folders that a task has at /."""

import asyncio
import os
import shutil
from pathlib import Path
from subprocess import DEVNULL, PIPE

from harbor.environments.base import BaseEnvironment, ExecResult

OWN = ("app", "installed-agent", "logs", "solution", "tests")
# The mounts exist only in the namespace of one command.
ENTER = """
for place in "$0"/*; do
  case " $OWN " in *" ${place##*/} "*) ;; *) mount --rbind "/${place##*/}" "$place" ;; esac
done
exec unshare --root "$0" --wd "$1" bash -c "$2"
"""


class Chroot(BaseEnvironment):
    @staticmethod
    def type():
        return "chroot"

    def _validate_definition(self):
        """There is no image."""

    async def start(self, force_build):
        self.root = self.trial_paths.trial_dir.resolve() / "root"
        for name in {*OWN, *(path.name for path in Path("/").iterdir() if path.is_dir())}:
            (self.root / name).mkdir(parents=True)
        for name in ("agent", "verifier", "artifacts"):
            (self.root / "logs" / name).mkdir()

    async def stop(self, delete):
        """The root stays, for the test to look at."""

    def outside(self, path):
        return self.root / str(path).lstrip("/") if Path(path).parts[1] in OWN else Path(path)

    async def upload_file(self, source_path, target_path):
        shutil.copy(source_path, self.outside(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, self.outside(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(self.outside(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        shutil.copytree(self.outside(source_dir), target_dir, dirs_exist_ok=True)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        # As in a container, the key is only there if the agent passes it.
        host = {k: v for k, v in os.environ.items() if k not in ("ANTHROPIC_API_KEY", "PYTHONPATH")}
        process = await asyncio.create_subprocess_exec(
            *("unshare", "--map-root-user", "--mount", "sh", "-ec", ENTER),
            *(self.root, cwd or "/app", command),
            env={**host, "OWN": " ".join(OWN), **(self._merge_env(env) or {})},
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
        )
        stdout, stderr = (data.decode() for data in await process.communicate())
        return ExecResult(stdout=stdout, stderr=stderr, return_code=process.returncode)
