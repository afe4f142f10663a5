import os

from npseq2seq.files import atomic_write, check_writable


def test_checking_a_path_does_not_disturb_its_writer(tmp_path):
    path = tmp_path / "model.npz"
    with atomic_write(path) as file:
        file.write(b"whole")
        check_writable(path)
        assert not path.exists()
    assert path.read_bytes() == b"whole" and os.listdir(tmp_path) == ["model.npz"]


def test_a_link_and_a_files_permissions_survive_a_save(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink() and real.read_bytes() == b"new"
    assert real.stat().st_mode & 0o777 == 0o600
