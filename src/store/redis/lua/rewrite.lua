-- Writes a budget back, which completes a reset and fits its expiry to the rates in force. The
-- argument is for how long to pause it, as microseconds and nanoseconds.

local micros, nanos = read('<dd', ARGV[count + 2])
local ends, ends_ns = time_in(nanos)
ends = ends + micros
if (ends - paused) * 1000 > paused_ns - ends_ns then
  paused, paused_ns = ends, ends_ns
end
if stored[1] or micros + nanos > 0 then
  save()
end
return ''
