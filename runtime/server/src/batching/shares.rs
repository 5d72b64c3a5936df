//! Divides a step's tokens among the jobs.

/// `wanted` has the tokens that each job has left to evaluate, in order of arrival.
///
/// An answer wants one, and always gets it. The oldest prompt gets half of the rest, so that it
/// cannot starve. What is left goes to the shortest prompts, so that they do not wait for a long one.
pub fn divide(batch: usize, wanted: &[usize]) -> Vec<usize> {
    let mut shares: Vec<usize> = wanted
        .iter()
        .map(|&count| usize::from(count == 1))
        .collect();
    let mut room = batch - shares.iter().sum::<usize>();

    let mut prompts: Vec<usize> = (0..wanted.len()).filter(|&job| wanted[job] > 1).collect();
    if let Some(&oldest) = prompts.first() {
        shares[oldest] = wanted[oldest].min(room.div_ceil(2));
        room -= shares[oldest];
    }

    prompts.sort_by_key(|&job| wanted[job]);
    for job in prompts {
        let more = (wanted[job] - shares[job]).min(room);
        shares[job] += more;
        room -= more;
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::divide;

    #[test]
    fn answers_come_first_and_no_prompt_starves_another() {
        assert_eq!(divide(8, &[100]), [8]);
        assert_eq!(divide(8, &[100, 1, 1]), [6, 1, 1]);
        assert_eq!(divide(8, &[100, 50, 3, 1]), [4, 0, 3, 1]);
        assert_eq!(divide(8, &[6, 6]), [6, 2]);
        assert_eq!(divide(3, &[1, 9, 1]), [1, 1, 1]);
    }
}
