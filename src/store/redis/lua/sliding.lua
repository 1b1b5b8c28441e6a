-- The twin of `algorithm/sliding`: a head, which is a running total and the tick at which its
-- newest permit expires, and a ring of the head's snapshots, each in a field of its own.
--
-- Snapshots are numbered. `base` is the newest that has expired, and the usage since is kept beside
-- the head with the expiry of the next, so that most calls read no other field.

local TOTALS = 2 ^ 52

kinds[2] = function(argument, field, value, forgiven)
  local cost, limit, ceiling, tick, period, sub_window, entries = read('<ddddddd', argument, 2)
  local seen = floor(now / tick)
  local due = seen + period + (now % tick > 0 and 1 or 0)

  -- `live` is how many snapshots were unexpired when the head was last charged.
  local expiry, total, used, base, last, live, next_expiry = 0, 0, 0, 0, 0, 0, 0
  if value and read('<d', value) > seen then
    expiry, total, used, base, last, live, next_expiry = read('<ddddddd', value)
    used = forgiven and 0 or used
  end

  -- A snapshot's expiry, the permits held after it, and its total.
  local function snapshot(number)
    local ends, sum = read('<dd', call('HGET', key, field .. number % entries))
    return ends, min((total - sum) % TOTALS, used), sum
  end

  -- The first snapshot after the base that passes a test, as all later ones do, or else `last + 1`.
  -- It tries the oldest first, which is where steady traffic finds it.
  local function search(passes)
    local low, high, middle = base + 1, last + 1, base + 1
    while low < high do
      if passes(snapshot(middle)) then
        high = middle
      else
        low = middle + 1
      end
      middle = high > base + 2 and low == base + 2 and low or floor((low + high) / 2)
    end
    return low
  end

  if base < last and next_expiry <= seen then
    base = search(function(ends) return ends > seen end) - 1
    used = select(2, snapshot(base))
    next_expiry = base < last and snapshot(base + 1) or 0
  end

  local fits, frees = cost == 0 or used + cost <= limit, expiry
  if not fits and cost <= limit then
    local enough = search(function(_, held) return held + cost <= limit end)
    frees = enough <= last and snapshot(enough) or expiry
  end

  return {
    fits = fits,
    report = pack('<dddd', used, frees, expiry, due),
    charge = function()
      if cost == 0 then
        return false
      end
      -- When a sub-window ends it gets a snapshot, unless the ring is full or it holds nothing.
      if expiry > seen and due - expiry > (due - period) % sub_window and live < entries - 1
        and (base < last and select(2, snapshot(last)) or used) > 0
      then
        next_expiry = base < last and next_expiry or expiry
        last = last + 1
        writes[#writes + 1] = field .. last % entries
        writes[#writes + 1] = pack('<dd', expiry, total)
      end
      local spent = min(cost, ceiling - used)
      expiry, total, used, live = due, (total + spent) % TOTALS, used + spent, last - base
      return true
    end,
    -- Takes the permits out of the head, and of every snapshot that counts them.
    refund = function(receipt)
      local surplus, admitted = read('<dd', receipt)
      if admitted <= seen then
        return
      end
      local first = search(function(ends) return ends >= admitted end)
      surplus = min(surplus, first > base + 1 and select(2, snapshot(first - 1)) or used)
      for number = first, last do
        local ends, _, sum = snapshot(number)
        -- At once, since a long log has more of them than one command can be given.
        call('HSET', key, field .. number % entries, pack('<dd', ends, (sum - surplus) % TOTALS))
      end
      total, used = (total - surplus) % TOTALS, used - surplus
    end,
    save = function()
      return pack('<ddddddd', expiry, total, used, base, last, live, next_expiry),
        expiry * tick - now
    end,
  }
end
