-- The twin of the curve in `algorithm/warm_up.rs`. Its numbers follow a bucket's in the argument.

-- `value * factor / divisor`, rounded up, by long multiplication. `value` is at most `divisor`.
local function scaled(value, factor, divisor)
  local quotient, rest = 0, 0
  for bit = select(2, math.frexp(factor)) - 1, 0, -1 do
    quotient, rest = quotient * 2, rest * 2
    if factor >= 2 ^ bit then
      factor, rest = factor - 2 ^ bit, rest + value
    end
    while rest >= divisor do
      quotient, rest = quotient + 1, rest - divisor
    end
  end
  return rest > 0 and quotient + 1 or quotient
end

kinds[5] = function(argument, _, value, forgiven, written, written_ns)
  local gain, hot, warm, surcharge, patience = read('<ddddd', argument, 82)

  -- What tokens that add `added` to this warmth cost beyond their own credit.
  local function extra(warmth, added)
    local before = max(warm - warmth, 0)
    if before == 0 then
      return 0
    end
    local after = max(before - added, 0)
    return scaled(scaled(before - after, before + after, warm), surcharge, warm)
  end

  return bucket(argument, value, forgiven, written, written_ns, true, {
    -- The price and the new warmth, after a gap since the last turn ended.
    charge = function(cost, warmth, gap)
      warmth = gap < patience and warmth or max(warmth - gap, 0)
      return cost + extra(warmth, gain), min(warmth + gain, hot)
    end,
    -- What comes back and the new warmth, from the warmth at the admission and what its stated and
    -- true costs add.
    refund = function(surplus, warmth, admitted, stated, kept)
      surplus = surplus + extra(admitted, stated) - extra(admitted, kept)
      return surplus, min(warmth + surplus, admitted + kept, hot)
    end,
  })
end
