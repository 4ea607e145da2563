"""Real jobs that carry on in place."""


def test_every_call_goes_on_without_rank_0_and_one_that_died_in_the_recovery(run_job):
    reports, stderr = run_job(
        "--carry-on -np 5",
        """
        os.environ["ADAPTRAIN_HOSTNAME"] = f"host{worker // 2}"
        even = hvd.ProcessSet([0, 2, 4])
        hvd.init(process_sets=[even])
        if worker == 3:
            before(Worker, "_wire", die)
        assert total() == 11111
        if worker == 0:
            die()
        seen = {"sum": total(), "seat": [hvd.rank(), hvd.size()]}
        own = np.full(5, float(worker))
        seen["average"] = hvd.allreduce(np.full(300_001, 3.0 * worker))[-1].round(9)
        seen["max"] = hvd.allreduce(-own, op=hvd.Max)[0]
        seen["allgather"] = hvd.allgather(own[:1]).tolist()
        seen["objects"] = hvd.allgather_object(worker)
        seen["broadcast"] = hvd.broadcast(own, 4)[0]
        seen["alltoall"] = hvd.alltoall(10 * own + np.arange(5)).tolist()
        seen["reducescatter"] = hvd.reducescatter(own + np.arange(5), op=hvd.Sum).tolist()
        seen["set"] = total(even) if even.included() else None
        try:
            hvd.broadcast_(own, 0)
        except hvd.HorovodInternalError:
            seen["kept"] = own[0]
        hvd.barrier()
        seen["live"] = hvd.live_ranks()
        seen["joined"] = None if worker == 1 else hvd.allreduce(3 * own)[0].round(9)
        assert hvd.join() in (1, 2, 4)
        report(seen)
        """,
    )

    assert reports == {
        rank: {
            "sum": 10110,
            "seat": [rank, 5],
            "average": 7,
            "max": -1,
            "allgather": [1, 2, 4],
            "objects": [1, 2, 4],
            "broadcast": 4,
            "alltoall": [10 + rank, 20 + rank, 40 + rank],
            "reducescatter": [7 + 3 * rank],
            "set": None if rank == 1 else 10100,
            "kept": rank,
            "live": [1, 2, 4],
            "joined": None if rank == 1 else 6,
        }
        for rank in (1, 2, 4)
    }
    assert stderr.count("the job carries on") == 1
    assert "the job carries on without ranks 0 and 3." in stderr


def test_each_way_of_failing_is_a_loss_even_with_a_forked_child_or_during_shutdown(run_job):
    reports, stderr = run_job(
        "--carry-on -np 6",
        """
        def fail_with_clean_up():
            try:
                raise RuntimeError("on purpose")
            finally:
                hvd.shutdown()

        def hide_the_status():
            raise SystemExit(4)

        def leave_a_child():
            if os.fork() == 0:
                await_file("report5")
                os._exit(0)
            die()

        # Silence cannot be what ends any of these waits.
        os.environ["ADAPTRAIN_FAILURE_TIMEOUT_SECONDS"] = "1000"
        hvd.init(process_sets="dynamic")
        totals = []
        ways = [fail_with_clean_up, lambda: sys.exit(3), hide_the_status, leave_a_child]
        for step, fail in enumerate(ways):
            if step == worker:
                fail()
            totals.append(total())
        pair = hvd.add_process_set([3, 4, 5])
        totals.append(total(pair))
        if worker == 4:
            await_file("lingering")
            die()
        # With a process set, it waits for rank 4.
        pathlib.Path("lingering").touch()
        hvd.shutdown()
        hvd.init()
        report([totals, hvd.rank(), hvd.size(), total()])
        """,
    )

    assert reports == {5: [[111110, 111100, 111000, 110000, 110000], 0, 1, 100000]}
    assert all(f"lost rank {rank} on" in stderr for rank in range(5)), stderr
    assert all(f"carries on without rank {rank}." in stderr for rank in (1, 3, 4)), stderr


def test_a_rank_that_holds_the_gil_during_a_recovery_is_waited_for(run_job):
    reports, stderr = run_job(
        "--carry-on -np 3",
        """
        import ctypes

        holds = []

        def hold_the_gil():
            if worker == 0 and len(holds) < 2:
                holds.append(ctypes.PyDLL(None).usleep(2_600_000))

        os.environ["ADAPTRAIN_HOSTNAME"] = f"host{worker}"
        os.environ["ADAPTRAIN_FAILURE_TIMEOUT_SECONDS"] = "2"
        os.environ["ADAPTRAIN_ADAPT"] = "0"
        hvd.init()
        # While it is being dialled, and while the other's engine is waiting for its own.
        before(Worker, "_wire", hold_the_gil)
        before(hvd._bootstrap.mesh.Mesh, "wiring", hold_the_gil)
        total()
        if worker == 2:
            die()
        report([total(), hvd.live_ranks(), len(holds)])
        """,
    )

    assert reports == {0: [11, [0, 1], 2], 1: [11, [0, 1], 0]}
    assert "carries on with the same ranks" in stderr
