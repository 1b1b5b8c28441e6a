-- Loads a budget: a hash with a header in field 0, and the states of its limits in A, B and so on.

local fields = {'0'}
for index = 1, count do
  fields[index + 1] = string.char(64 + index)
end
local stored = call('HMGET', key, unpack(fields))

-- `stamp` changes whenever receipts become void. `expires` is the key's expiry, in real time.
local stamp, expires, paused, paused_ns, booked, booked_ns = real, 0, 0, 0, 0, 0
local forgiven, written, written_ns = forgive == 1, nil, nil
if stored[1] then
  local known
  known, stamp, expires, written, written_ns, paused, paused_ns, booked, booked_ns =
    read('<ddddHdHdH', stored[1])
  if known > version then
    return known
  end
  if until_time(written, written_ns) > 0 then
    now, now_ns = written, written_ns
  end
  forgiven = forgiven or known < cleared
  -- A bucket's credit is of no use if it was counted on a line that had already ended: by a sharer
  -- who had not yet heard of the new rate, or under a control record that is lost.
  local after_bend = (written - bent) * 1000 > bent_ns - written_ns
  if not (known < created or known < retuned and after_bend) then
    written = nil
  end
  if forgiven or written then
    stamp = max(real, stamp + 1)
  end
  if forgiven then
    paused, paused_ns = 0, 0
  end
end

local limits = {}
for index = 1, count do
  local argument = ARGV[index + 1]
  limits[index] = kinds[argument:byte()](
    argument, fields[index + 1], stored[index + 1], forgiven, written, written_ns)
end

local function save()
  local owing = max(paused - now, 0)
  for index = 1, count do
    local value, micros = limits[index].save()
    owing = max(owing, micros)
    writes[#writes + 1] = fields[index + 1]
    writes[#writes + 1] = value
  end
  -- A manual clock may stand still, so its keys get a day. No key gets over a century.
  local needed = min(owing, 3.2e15) + (manual and real + 86400e6 or now) + 1e6
  local extend = expires < needed
  if extend then
    -- The extra second saves a busy key from doing this at every call.
    expires = needed + 1e6
  end
  local header =
    pack('<ddddHdHdH', version, stamp, expires, now, now_ns, paused, paused_ns, booked, booked_ns)
  call('HSET', key, '0', header, unpack(writes))
  if extend then
    call('PEXPIRE', key, ceil((expires - real) / 1000))
  end
end
