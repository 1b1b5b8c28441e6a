//! Dividing 128 bits by 64, which the compiler does through a call however small the quotient is.

/// `dividend / divisor`, if that fits in 64 bits.
#[inline(always)]
pub(crate) fn divide(dividend: u128, divisor: u64) -> Option<u64> {
    let high = (dividend >> 64) as u64;
    if high >= divisor {
        return None;
    }
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    {
        let quotient;
        // SAFETY: it faults only if the quotient does not fit, or the divisor is zero. The test
        // above rules out both.
        unsafe {
            std::arch::asm!(
                "div {divisor}",
                divisor = in(reg) divisor,
                inout("rax") dividend as u64 => quotient,
                inout("rdx") high => _,
                options(nomem, nostack),
            );
        }
        Some(quotient)
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    Some((dividend / u128::from(divisor)) as u64)
}
