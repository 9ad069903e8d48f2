from ckptsolve import Chain, minimum_budget, replay, rotor, tradeoff

chain = Chain.from_lists(
    forward_seconds=[1.0] * 6,
    backward_seconds=[2.0] * 6,
    output_bytes=[10] * 6,
    kept_bytes=[50] * 6,
)
schedule = rotor(chain, budget=180)
print(schedule)  # pin 0, pass 1..2, record 3..5, backward 5..3, record 0..2, backward 2..0
print(replay(chain, schedule))  # 21 seconds, 180 bytes
print(minimum_budget(chain))  # 80
print(tradeoff(chain))  # from 33 seconds at 80 bytes to 18 seconds at 320
