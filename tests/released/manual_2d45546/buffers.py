from alfbuf import RingBuffer, TensorSpec

ring = RingBuffer({"count": TensorSpec((), "int64")}, num_environments=2, max_length=3)
for count in range(5):
    ring.enqueue({"count": [count, 100 + count]})  # [envs, ...]
ring.extend({"count": [[105, 106]]}, env_ids=[1])  # [envs, time, ...]

assert ring.get_field("count", env_ids=1, positions=[4, 6]).tolist() == [104, 106]
assert ring.dequeue(n=2)["count"].tolist() == [[2, 3], [104, 105]]
