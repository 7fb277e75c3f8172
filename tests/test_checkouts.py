import os

from redea.checkouts import read_text


def test_a_folder_in_a_files_place_reads_as_empty_and_leaks_no_descriptor(tmp_path):
    before = len(os.listdir("/dev/fd"))
    assert read_text(str(tmp_path)) == ""
    assert len(os.listdir("/dev/fd")) <= before
