-- The twin of the token bucket, the leaky bucket and warm-up. Their state is a credit, which is
-- stored as the credit at the time of writing and the *debt* beyond that. Costs come as credit.

-- Debts are exact up to 2^53, rounded above, and held to this.
local DEEPEST = 2 ^ 61

-- A cost fits while the debt is at most `room`, and may be booked while it is at most `queue`. The
-- state matters for `linger` after the debt is paid, and a unit of it for `drain` microseconds.
local function bucket(argument, value, forgiven, written, written_ns, paced, curve)
  local cost, room, queue, linger, drain, s0, s1, s2, offset_high, offset_low =
    read('<dddddddddd', argument, 2)
  local line = {s0, s1, s2, offset_high, offset_low}
  local high, low = credit_at(line, now, now_ns)

  local debt, warmth = -DEEPEST, 0
  if value and not forgiven then
    local then_high, then_low
    then_high, then_low, debt, warmth = read('<dddd', value)
    if written then
      then_high, then_low = credit_at(line, written, written_ns)
    end
    debt = max(debt - difference(high, low, then_high, then_low), -DEEPEST)
  end

  -- The credit that the next `nanos` earn.
  local function earned(nanos)
    if nanos == 0 then
      return 0
    end
    local later_high, later_low = credit_at(line, now, now_ns + nanos)
    return difference(later_high, later_low, high, low)
  end

  return {
    fits = cost == 0 or debt <= room,
    report = pack('<dddd', debt, warmth, 0, 0),
    -- Doubles bracket the nanosecond at which a turn comes, and the exact line finds it. Past 52
    -- days they cannot tell nanoseconds apart, and the later end stands.
    wait = function()
      if debt > queue then
        return math.huge
      end
      local slope, missing = ((s2 * LIMB + s1) * LIMB + s0) / 2 ^ 60, debt - room
      local early, late = max(floor((missing - 1) / slope) - 8, 0), ceil(missing / slope) + 8
      while late < 2 ^ 52 and early + 1 < late do
        local middle = floor((early + late) / 2)
        if earned(middle) >= missing then
          late = middle
        else
          early = middle
        end
      end
      return late
    end,
    charge = function(ahead)
      if cost == 0 then
        return false
      end
      local start, price = max(debt, earned(paced and ahead or max(ahead, 0))), cost
      if curve then
        price, warmth = curve.charge(cost, warmth, start - debt)
      end
      debt = min(start + price, DEEPEST)
      return true
    end,
    -- `booked` is in how many nanoseconds the latest booked turn comes.
    refund = function(receipt, booked)
      local surplus, mark_high, mark_low = read('<ddd', receipt)
      local mark = difference(mark_high, mark_low, high, low)
      if not paced then
        debt = debt - max(surplus - max(earned(booked) - mark, 0), 0)
      elseif debt == mark then
        if curve then
          surplus, warmth = curve.refund(surplus, warmth, read('<ddd', receipt, 25))
        end
        debt = debt - surplus
      end
    end,
    save = function()
      return pack('<dddd', high, low, debt, warmth), (debt + linger) * drain
    end,
  }
end

kinds[3] = function(argument, _, value, forgiven, written, written_ns)
  return bucket(argument, value, forgiven, written, written_ns, false)
end

kinds[4] = function(argument, _, value, forgiven, written, written_ns)
  return bucket(argument, value, forgiven, written, written_ns, true)
end
