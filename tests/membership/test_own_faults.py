"""Ranks that drop out of a carry-on job while their process lives on."""


def test_a_rank_whose_engine_gives_out_gets_an_error_and_holds_nobody_up(run_job):
    reports, _ = run_job(
        "--carry-on -np 5",
        """
        import resource, sys, threading
        import psutil
        from adaptrain._carrying_on import CarryingOn

        def fail_in(call):
            try:
                call()
            except hvd.HorovodInternalError as error:
                report(str(error))

        def run_out_of_memory():
            gradient = np.empty(1 << 28, np.uint8)
            limit = psutil.Process().memory_info().vms + gradient.nbytes // 2
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
            fail_in(lambda: hvd.allreduce_(gradient, name="too large to back up"))

        def fail_beside_a_blocked_thread():
            is_blocked = threading.Event()
            hvd._native.while_waiting(lambda _: is_blocked.set())
            alone = lambda: hvd.allreduce(np.ones(1), name="nobody else makes it")
            thread = threading.Thread(target=fail_in, args=[alone])
            thread.start()
            is_blocked.wait()
            try:
                raise KeyError
            except KeyError:
                hvd.shutdown()
            thread.join()

        if worker == 3:
            recover = CarryingOn._recover
            CarryingOn._recover = lambda *arguments: (recover(*arguments), 1 / 0)
        hvd.init()
        if worker == 0:
            sys.stderr.close()  # Its notices of the losses must not cost it its place.
        total()
        if worker == 4:
            die()
        if worker == 3:
            fail_in(lambda: [total() for _ in range(3)])
        else:
            total()
        if worker == 1:
            run_out_of_memory()
        elif worker == 2:
            await_file("report1")
            await_file("report3")
            fail_beside_a_blocked_thread()
        elif worker == 0:
            report(total())
        await_file("report0")
        """,
    )

    assert reports[0] == 1
    assert "bad_alloc" in reports[1]
    assert "has shut down because of an error" in reports[2]
    assert "division by zero" in reports[3]
