//! Integer division that loses nothing.

/// `amount` × `part` ÷ `whole`, and never more than `amount`. Nothing of an empty whole.
pub fn fraction(amount: u64, part: u64, whole: u64) -> u64 {
    let scaled = (u128::from(amount) * u128::from(part.min(whole))).checked_div(whole.into());
    scaled.map_or(0, |scaled| scaled as u64)
}

/// Parts of `amount` in proportion to the weights, which sum to it exactly.
/// Empty if no weight is above zero.
pub fn split<K>(amount: u64, weights: impl IntoIterator<Item = (K, u64)>) -> Vec<(K, u64)> {
    let mut parts: Vec<_> = weights
        .into_iter()
        .filter(|(_, weight)| *weight > 0)
        .collect();
    let mut weight_left: u128 = parts.iter().map(|(_, weight)| u128::from(*weight)).sum();
    let mut left = amount;
    for (_, part) in &mut parts {
        let weight = u128::from(*part);
        *part = (u128::from(left) * weight / weight_left) as u64;
        left -= *part;
        weight_left -= weight;
    }
    parts
}
