-- Reads a limiter's control record, KEYS[1], after creating it if need be, swapping in new settings
-- if it is still at the expected version, and adding to its counters.
--
-- ARGV: the declaration; milliseconds to keep the record; a version that it must have reached; the
-- expected version or nothing, the next one, and its settings; then an amount for each counter.
--
-- Versions follow the server's clock, so that a record made anew is ahead of the budgets' versions.

local key = KEYS[1]
local counters = {'allowed', 'refused', 'waited', 'wait_micros', 'overflowed', 'degraded'}
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

local version, least, swapped = redis.call('HGET', key, 'version'), tonumber(ARGV[3]), 0
if not version or tonumber(version) < least then
  version = string.format('%.0f', math.max(now, least + 1))
  redis.call('HSET', key, 'version', version, 'created', version, 'declared', ARGV[1])
elseif version == ARGV[4] then
  redis.call('HSET', key, 'version', ARGV[5], 'settings', ARGV[6])
  swapped = 1
end
-- An hour's slack saves most reads from writing.
if redis.call('PTTL', key) < ARGV[2] - 3600e3 then
  redis.call('PEXPIRE', key, ARGV[2])
end
for index, counter in ipairs(counters) do
  if ARGV[6 + index] ~= '0' then
    redis.call('HINCRBY', key, counter, ARGV[6 + index])
  end
end
return {
  swapped,
  now,
  redis.call('HMGET', key, 'version', 'created', 'settings'),
  redis.call('HMGET', key, unpack(counters)),
}
