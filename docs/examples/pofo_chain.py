from ckptsolve import Chain, pofo, replay

chain = Chain.from_lists(
    forward_seconds=[1.0] * 6,
    backward_seconds=[2.0] * 6,
    output_bytes=[10] * 6,
    kept_bytes=[50] * 6,
)
schedule = pofo(chain, budget=180, bandwidth=25)
result = replay(chain, schedule, bandwidth=25)
print(result)  # 19 seconds, 180 bytes; rotor takes 21 seconds
for copy in result.transfers:
    print(copy.action.value, copy.stage, copy.start, copy.end)
