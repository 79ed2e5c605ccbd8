"""The lessons under real nbgrader, and the grader on a real Dask cluster."""

import os
import shutil
import subprocess
import sys
import threading
import time

import nbformat
import psutil

from fluidnb import cli
from tests.course.support import SOURCES, Copy, extra, grade, solution, table


def test_nbgrader_hands_out_a_lesson_and_gives_the_same_partial_credit(tmp_path, monkeypatch):
    extra("nbgrader")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), os.pathsep)  # it runs `alembic`

    def nbgrader(*arguments):
        command = [sys.executable, "-m", "nbgrader", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    (tmp_path / "source/week").mkdir(parents=True)
    shutil.copy(SOURCES["04-gradient-rules"], tmp_path / "source/week/rules.ipynb")
    nbgrader("generate_assignment", "week")
    notebook = nbformat.read(tmp_path / "release/week/rules.ipynb", 4)
    cells = {cell.id: cell for cell in notebook.cells}
    assert cells["gather_rule"].source == Copy("04-gradient-rules", False).source("gather_rule")
    cells["matmul_rule"].source = solution("matmul_rule")  # 3 points
    cells["softsign_rule"].source = solution("softsign_rule").replace("fl.abs", "")  # 1 of 2
    for folder in ("submitted/student/week", "class"):
        (tmp_path / folder).mkdir(parents=True)
        nbformat.write(notebook, tmp_path / folder / "rules.ipynb")
    nbgrader("autograde", "week")
    with extra("nbgrader.api").Gradebook(f"sqlite:///{tmp_path}/gradebook.db") as book:
        theirs = book.find_submission("week", "student")
        assert (theirs.score, theirs.max_score) == (4, 11)
    ours = grade(tmp_path)["rules.ipynb"]
    assert (ours["score"], ours["max_score"], ours["status"]) == ("4", "11", "ok")


def test_dask_regrades_the_notebook_of_a_worker_that_is_lost(tmp_path):
    distributed = extra("distributed")
    marker = tmp_path / "worker"
    stall = f"""import os, time
if not os.path.exists({str(marker)!r}):
    open({str(marker)!r}, "w").write(str(os.getppid()))
    time.sleep(25)"""
    Copy().insert(stall).save(tmp_path / "class/a.ipynb")
    Copy().remove("td_loss").save(tmp_path / "class/b.ipynb")
    Copy(solved=False).save(tmp_path / "class/c.ipynb")
    (tmp_path / "class/d.ipynb").write_text("no notebook")
    lost, is_over = [], threading.Event()

    def kill_the_worker_that_grades_a(pids):
        while not is_over.is_set() and not (marker.exists() and marker.read_text()):
            time.sleep(0.05)
        if (pid := int(marker.read_text())) in pids:
            psutil.Process(pid).kill()
            lost.append(pid)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, local_directory=tmp_path, **options) as cluster:
        pids = [nanny.pid for nanny in cluster.workers.values()]
        killer = threading.Thread(target=kill_the_worker_that_grades_a, args=[pids])
        killer.start()
        try:
            grade(tmp_path, "--scheduler", cluster.scheduler_address)
        finally:
            is_over.set()
            killer.join()
    assert len(lost) == 1
    found = [(row["score"], row["status"]) for row in table(tmp_path / "grades.csv")]
    assert found == [("10", "ok"), ("8", "missing_cell"), ("0", "ok"), ("0", "not_a_notebook")]


def test_a_bad_scheduler_address_leaves_the_gradebook_alone(tmp_path, capsys):
    extra("distributed")
    work, book = Copy().save(tmp_path / "a.ipynb"), tmp_path / "grades.csv"
    assert cli.main(["grade", str(work), "--csv", str(book), "--scheduler", "no://address"]) == 1
    assert "No Dask scheduler" in capsys.readouterr().err and not book.exists()
