-- The twin of `algorithm/fixed_window.rs`. The state is the number of the next window, and the
-- count spent until then.

kinds[1] = function(argument, _, value, forgiven)
  -- The period is in microseconds if `fine` is 0, and otherwise in nanoseconds.
  local cost, limit, ceiling, period, fine = read('<ddddd', argument, 2)
  local ends, used = floor(now / period), 0
  if fine == 1 then
    ends = ends * 1000 + floor((now % period * 1000 + now_ns) / period)
    period = period / 1000
  end
  ends = ends + 1
  if value and not forgiven then
    local stored_ends, stored_used = read('<dd', value)
    if stored_ends == ends then
      used = stored_used
    end
  end

  return {
    fits = cost == 0 or used + cost <= limit,
    report = pack('<dddd', used, ends, ends, ends),
    charge = function()
      used = min(used + cost, ceiling)
      return cost > 0
    end,
    refund = function(receipt)
      local surplus, window = read('<dd', receipt)
      if window == ends and used < ceiling then
        used = max(used - surplus, 0)
      end
    end,
    save = function()
      return pack('<dd', ends, used), used > 0 and ends * period - now or 0
    end,
  }
end
