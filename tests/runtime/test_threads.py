"""Concurrent calls, worker threads, `fork`, signals and interpreter exit."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ulna
from tests.runtime import sample
from ulna.platform.threads import count_available_cores

requires_procfs = pytest.mark.skipif(sys.platform != "linux", reason="the test reads /proc")
requires_posix = pytest.mark.skipif(os.name != "posix", reason="the test forks or sends signals")


def test_concurrent_calls_with_different_shapes_match_serial_results():
    caller_count = 8
    images = [
        sample.make_image(30 + 7 * index, 90 - 5 * index, index) for index in range(caller_count)
    ]
    expected_outputs = [*map(ulna.load(sample.make_model_bytes(), threads=1), images)]
    model = ulna.load(sample.make_model_bytes(), threads=2)
    barrier = threading.Barrier(caller_count)

    def check_calls(image, expected):
        barrier.wait()
        intermediate = model.run({"x": image}, outputs=["wide"])["wide"]  # Triggers a compilation.
        assert intermediate.shape[2:] == image.shape[2:]
        for _ in range(100):
            assert np.array_equal(model(image), expected)

    with ThreadPoolExecutor(caller_count) as executor:
        list(executor.map(check_calls, images, expected_outputs))


@requires_procfs
def test_idle_workers_sleep_and_keep_the_affinity_mask():
    output = sample.run_script("""
        from pathlib import Path
        mask = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, mask)
        model = ulna.load(sample.make_model_bytes(), threads=3)
        old_ids = set(os.listdir("/proc/self/task"))
        model(sample.make_image(200, 200))
        worker_ids = set(os.listdir("/proc/self/task")) - old_ids

        def read_state(thread_id):
            return Path(f"/proc/self/task/{thread_id}/stat").read_text().rpartition(")")[2][1]

        while set(map(read_state, worker_ids)) != {"S"}:
            time.sleep(0.01)
        masks = [os.sched_getaffinity(int(worker_id)) for worker_id in worker_ids]
        print(masks == [mask, mask])
    """)
    assert output == "True"


@requires_posix
def test_child_forked_during_calls_and_compilation_can_do_both():
    output = sample.run_script("""
        import itertools
        model = ulna.load(sample.make_model_bytes(), threads=2)
        image = sample.make_image(100, 100)
        expected = model(image)

        def call_repeatedly():
            while True:
                model(image)

        def compile_repeatedly():
            for seed in itertools.count(1):
                ulna.load(sample.make_model_bytes(seed))
                time.sleep(0.005)

        threading.Thread(target=call_repeatedly, daemon=True).start()
        threading.Thread(target=compile_repeatedly, daemon=True).start()
        for seed in range(1000, 1006):
            time.sleep(0.02)
            if (child_id := os.fork()) == 0:
                new_model = ulna.load(sample.make_model_bytes(seed), threads=2)
                is_correct = np.array_equal(model(image), expected) and new_model(image).any()
                os._exit(0 if is_correct else 1)
            print(os.waitpid(child_id, 0)[1], flush=True)
    """)
    assert output.split() == ["0"] * 6


def test_close_and_exit_during_calls_do_not_crash():
    output = sample.run_script("""
        image = sample.make_image(300, 300)
        closed_model = ulna.load(sample.make_model_bytes(), threads=2)
        open_model = ulna.load(sample.make_model_bytes(), threads=2)
        expected = open_model(image)
        started = threading.Event()

        def call_until_closed(model):
            try:
                while np.array_equal(model(image), expected):
                    started.set()
            except ulna.UlnaError as error:
                print(error)

        caller = threading.Thread(target=call_until_closed, args=[closed_model])
        caller.start()
        started.wait()
        threading.Thread(target=call_until_closed, args=[open_model], daemon=True).start()
        closed_model.close()
        caller.join()
    """)
    assert output == "the model is closed"


def test_exit_waits_for_a_daemon_thread_to_leave_llvm():
    output = sample.run_script("""
        from ulna.codegen.llvm import jit
        entered = threading.Event()
        emit_object = jit._Module.emit_object

        def emit_object_with_delay(*arguments):
            entered.set()
            time.sleep(0.2)
            code = emit_object(*arguments)
            print("returned")
            return code

        def load_models():
            for seed in range(2000, 3000):
                ulna.load(sample.make_model_bytes(seed))

        jit._Module.emit_object = emit_object_with_delay
        threading.Thread(target=load_models, daemon=True).start()
        entered.wait()
    """)
    assert set(output.split()) == {"returned"}


@requires_posix
def test_keyboard_interrupt_leaves_the_model_usable():
    output = sample.run_script("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = ulna.load(sample.make_model_bytes(), threads=2)
        image = sample.make_image(300, 300)
        expected = model(image)
        for _ in range(20):
            try:
                threading.Timer(0.003, os.kill, [os.getpid(), signal.SIGINT]).start()
                while True:
                    model(image)
            except KeyboardInterrupt:
                print(np.array_equal(model(image), expected))
    """)
    assert output.split() == ["True"] * 20


@pytest.mark.parametrize(
    ("cgroup_files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "150000 100000"}, 2),
        ({"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            {
                "cpu/pod/app/cpu.cfs_quota_us": "50000\n",
                "cpu/pod/app/cpu.cfs_period_us": "100000\n",
            },
            1,
        ),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_cgroup_quota_limits_the_core_count(tmp_path, monkeypatch, cgroup_files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
    files["proc/self/cgroup"] = "3:cpu,cpuacct:/pod/app\n0::/pod/app\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert count_available_cores(tmp_path) == expected


@requires_posix
def test_child_forked_during_a_stateful_call_runs():
    output = sample.run_script("""
        import signal
        from tests.runtime.write_pickles import X, load_accumulator
        model = load_accumulator()
        entered = threading.Event()
        forked = threading.Event()
        get_run_function = model.engine.get_run_function

        def wait_for_fork(*arguments):
            del model.engine.get_run_function
            entered.set()
            forked.wait()
            return get_run_function(*arguments)

        model.engine.get_run_function = wait_for_fork
        threading.Thread(target=model, args=[X]).start()
        entered.wait()
        if (child_id := os.fork()) == 0:
            signal.alarm(30)
            os._exit(0 if np.allclose(model(X), 1 + 2 * X) else 1)
        forked.set()
        print(os.waitpid(child_id, 0)[1])
    """)
    assert output == "0"


@requires_procfs
@pytest.mark.skipif(count_available_cores() < 2, reason="pinning needs at least two CPUs")
def test_workers_started_by_a_pinned_thread_have_the_process_affinity():
    output = sample.run_script("""
        mask = os.sched_getaffinity(0)
        old_ids = set(os.listdir("/proc/self/task"))

        def call_while_pinned():
            os.sched_setaffinity(0, {min(mask)})
            model = ulna.load(sample.make_model_bytes(), threads=2)
            model(sample.make_image(200, 200))
            model.submit({"x": sample.make_image()}).result()
            old_ids.add(str(threading.get_native_id()))
            worker_ids = set(os.listdir("/proc/self/task")) - old_ids
            masks = [os.sched_getaffinity(int(worker_id)) for worker_id in worker_ids]
            print(len(masks) >= 2, masks == [mask] * len(masks))

        thread = threading.Thread(target=call_while_pinned)
        thread.start()
        thread.join()
    """)
    assert output == "True True"
