from forkback.sandbox.linux.mounts import layout
from forkback.sandbox.linux.mounts.layout import Layout
from forkback.sandbox.linux.mounts.table import MountTable


def test_without_root_a_home_in_a_crowded_folder_is_still_captured(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "IS_ROOT", False)
    home = tmp_path / "home"
    for folder in (home / "mounted", home / "own", *(tmp_path / f"{n}" for n in range(300))):
        folder.mkdir(parents=True)
    mounts = f"1 0 8:1 / / rw - ext4 disk rw\n2 1 0:9 / {home}/mounted rw - tmpfs none rw"

    personal = [str(home), str(tmp_path)]
    mount_points = Layout(MountTable(mounts), "/workspace", "/stores", personal, {}).mount_points

    assert {f"{home}", f"{home}/mounted", f"{home}/own"} <= mount_points.keys()
    assert len(mount_points) < 220
