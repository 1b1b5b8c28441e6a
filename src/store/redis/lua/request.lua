-- The start of every script on a budget: the request, and the time. `scripts.rs` says how the
-- files are joined.
--
-- KEYS[1] is the budget. KEYS[2], where one server holds both, is the limiter's control record.
-- ARGV[1] is read here. Then comes one argument for each stacked limit, and then the verb's own.
--
-- Lua's numbers are doubles, so they travel packed and never as text. A time is two of them: whole
-- microseconds, and the nanoseconds after that.

local call, pack, read = redis.call, struct.pack, struct.unpack
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local key = KEYS[1]

-- The control record as the caller knows it: its version, and the versions at which it was created,
-- reset and given new rates, the last at the time `bent`. The limiter is paused until `shut`.
-- `now` is negative unless the clock is manual. `forgive` is 1 to reset the key.
local version, created, cleared, retuned, bent, bent_ns, shut, shut_ns,
  now, now_ns, count, forgive = read('<dddddddddddd', ARGV[1])

-- A number as the reply means that nothing ran, since the caller's control record is out of date.
if KEYS[2] and tonumber(call('HGET', KEYS[2], 'version')) ~= version then
  return 0
end

local time = call('TIME')
local real = time[1] * 1e6 + time[2]
local manual = now >= 0
if not manual then
  now = real
end

-- Nanoseconds from now until a time.
local function until_time(micros, nanos)
  return (micros - now) * 1000 + (nanos - now_ns)
end

-- The time this many nanoseconds from now.
local function time_in(nanos)
  local micros = floor((now_ns + nanos) / 1000)
  return now + micros, min(max(now_ns + nanos - micros * 1000, 0), 999)
end

-- For each kind of limit, a function of its argument, its field's name and stored value, whether
-- the key has been reset since, and the time of that value if its credit is of no use. It returns
-- a table of
--   fits     whether the cost does
--   report   the packed numbers from which the caller works out its reading
--   charge   spends the cost, fit or not, from so many nanoseconds ahead
--   refund   gives back what it may of a receipt
--   save     returns the value to store, and in how many microseconds it will owe nothing
local kinds = {}

-- The fields and values to write. Errors do not roll back, so nothing is written before the end.
local writes = {}
