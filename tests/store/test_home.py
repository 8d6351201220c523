"""A home folder harms nothing around it, shows nothing to others, and can be left."""

import json
import stat
import subprocess

import pytest

from pulse_p2p import HomeError, InputError
from pulse_p2p.cli.leave import leave
from pulse_p2p.nodes.options import AtHome
from pulse_p2p.records.invite import Invite
from pulse_p2p.store.home import Home, default_home

INVITE = Invite(bytes(32), bytes(16), ())


def made(path, *, is_trainer):
    (home := Home(path)).lock()
    home.found("") if is_trainer else home.join(INVITE)
    (path / "weights").mkdir()
    (path / "weights" / "1.version").touch()
    home.unlock()
    return home


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize(
    "name", ["weights/1.safetensors", "joining/notes", "engine/main.py", "swarm", "a.py"]
)
def test_a_folder_with_other_files_is_refused_and_left_as_it_was(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    tmp_path.chmod(0o755)
    before = names(tmp_path)
    with pytest.raises(HomeError, match=r"holds other files.*new or empty"):
        Home(tmp_path).lock()
    assert (names(tmp_path), stat.S_IMODE(tmp_path.stat().st_mode)) == (before, 0o755)


def test_a_home_is_private_and_git_stages_none_of_it(tmp_path):
    def staged():
        for command in (["init", "-q"], ["add", "-A"], ["ls-files"]):
            listed = subprocess.check_output(["git", *command], cwd=tmp_path, text=True)
        return listed.split()

    (path := tmp_path / "home").mkdir(0o755)
    home = made(path, is_trainer=True)
    assert (staged(), stat.S_IMODE(path.stat().st_mode)) == ([], 0o700)
    (path / ".gitignore").write_text("*.log")  # as a project's folder that an earlier release took
    (path / "train.py").touch(), (path / "train.log").touch()
    home.lock(), home.unlock()
    assert staged() == ["home/.gitignore", "home/train.py"]


def test_leaving_deletes_volunteers_homes_and_never_a_key_that_signs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("platformdirs.user_data_path", lambda _: tmp_path)
    trainer, volunteer = (
        made(default_home(None), is_trainer=True),
        made(default_home(INVITE), is_trainer=False),
    )
    owner, shared = (made(tmp_path / name, is_trainer=False) for name in ("owner", "shared"))
    owner.key("owner")
    for name in ("weights/3.safetensors", "weights/my-model.safetensors", "engine/log", "engine/main.py"):
        (shared.path / name).parent.mkdir(exist_ok=True)
        (shared.path / name).touch()
    (shared.path / "copy-of-owner.key").touch()
    (tmp_path / "other" / "weights").mkdir(parents=True)
    before = names(tmp_path)
    for path in (trainer.path, owner.path, tmp_path / "other", tmp_path / "absent"):
        with pytest.raises(InputError, match="nothing was deleted"):
            leave(where=AtHome(path))
    shared.lock()
    with pytest.raises(HomeError, match=r"in use.*Nothing was deleted"):
        leave(where=AtHome())
    shared.unlock()
    assert names(tmp_path) == before

    capsys.readouterr()
    leave(where=AtHome(), json=True)
    said = map(json.loads, capsys.readouterr().out.splitlines())
    assert [each["home"] for each in said if each["event"] == "deleting"] == [
        str(volunteer.path),
        str(shared.path),
    ]
    own = ["copy-of-owner.key", "weights", "weights/my-model.safetensors", "engine", "engine/main.py"]
    kept = [name for name in before if not name.startswith((volunteer.path.name, "shared/"))]
    assert names(tmp_path) == sorted([*kept, *(f"shared/{name}" for name in own)])
