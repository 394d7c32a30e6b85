import threading

from tb_layerlens.writing.background import MAX_QUEUED_BYTES, Background


def test_a_full_queue_makes_the_producer_wait_and_drops_nothing():
    written, entered, release = [], threading.Event(), threading.Event()

    def slow_sink(batch):
        entered.set()
        release.wait()
        written.extend(batch)

    queue, accepted = Background(slow_sink, linger=3_600), []

    def produce():
        for item in range(20):
            queue.put(item, MAX_QUEUED_BYTES // 4)
            accepted.append(item)

    producer = threading.Thread(target=produce)
    producer.start()
    entered.wait()  # Only a producer that waits cuts the lingering short.
    held = list(accepted)
    release.set()
    producer.join()
    queue.flush()
    assert held == [0, 1, 2, 3]
    assert written == list(range(20))


def test_an_item_larger_than_the_queue_goes_through_alone():
    batches = []
    queue = Background(batches.append, linger=3_600)
    for item, size in [("before", 1), ("large", 2 * MAX_QUEUED_BYTES), ("after", 1)]:
        queue.put(item, size)
    queue.flush()
    assert batches == [["before"], ["large"], ["after"]]


def test_a_failure_is_handed_over_once_and_later_items_are_written():
    written = []
    queue = Background(lambda batch: written.append(1 / batch[0]), linger=3_600)
    for item in (0, 2):
        queue.put(item, 1)
        queue.flush()
    assert isinstance(queue.take_error(), ZeroDivisionError)
    assert queue.take_error() is None
    assert written == [0.5]
