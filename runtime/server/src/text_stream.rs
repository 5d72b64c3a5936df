//! Turns tokens' bytes into text that is safe to send: whole characters, and nothing that may begin
//! a stop sequence.

pub struct TextStream {
    stops: Vec<String>,
    /// The first bytes of a character.
    partial: Vec<u8>,
    /// Text that may turn out to begin a stop sequence.
    held: String,
}

impl TextStream {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self {
            stops,
            partial: Vec::new(),
            held: String::new(),
        }
    }

    /// The text that can be sent now, and the stop sequence that follows it, if one does.
    pub fn push(&mut self, bytes: &[u8]) -> (String, Option<String>) {
        self.decode(bytes);
        if let Some((at, stop)) = self.first_stop() {
            self.held.truncate(at);
            return (self.finish(), Some(stop));
        }
        let safe = unambiguous_length(&self.held, &self.stops);
        (self.held.drain(..safe).collect(), None)
    }

    /// The text that was held back. A character that was cut short is dropped.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    /// Adds whole characters to `held`, and leaves an unfinished one in `partial`.
    fn decode(&mut self, bytes: &[u8]) {
        self.partial.extend(bytes);
        let whole = self.partial.len() - unfinished_length(&self.partial);
        self.held += &String::from_utf8_lossy(&self.partial[..whole]);
        self.partial.drain(..whole);
    }

    /// The earliest stop sequence in `held`, and where it starts.
    fn first_stop(&self) -> Option<(usize, String)> {
        let locate = |stop: &String| Some((self.held.find(stop)?, stop.clone()));
        self.stops.iter().filter_map(locate).min()
    }
}

/// How much of `text` comes before an ending that may begin one of the markers.
pub fn unambiguous_length(text: &str, markers: &[impl AsRef<str>]) -> usize {
    for (at, _) in text.char_indices() {
        let rest = &text[at..];
        if markers.iter().any(|it| it.as_ref().starts_with(rest)) {
            return at;
        }
    }
    text.len()
}

/// How many bytes at the end begin a character that later bytes may complete.
fn unfinished_length(bytes: &[u8]) -> usize {
    let Some(last) = bytes.utf8_chunks().last() else {
        return 0;
    };
    let tail = last.invalid();
    let is_cut_short = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if is_cut_short { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_word(random: &mut fastrand::Rng, length: usize) -> String {
        let letters = ['a', 'b', 'é', '🦀'];
        (0..length)
            .map(|_| letters[random.usize(..letters.len())])
            .collect()
    }

    #[test]
    fn any_cutting_gives_the_text_before_the_stop() {
        let mut random = fastrand::Rng::with_seed(3);
        for round in 0..2000 {
            let text = random_word(&mut random, 20);
            let stop = random_word(&mut random, round % 4 + 1);
            let bytes_per_token = round % 5 + 1;

            let mut stream = TextStream::new(vec![String::new(), stop.clone()]);
            let mut sent = String::new();
            let mut stopped_by = None;
            for bytes in text.as_bytes().chunks(bytes_per_token) {
                let (released, found) = stream.push(bytes);
                sent += &released;
                if found.is_some() {
                    stopped_by = found;
                    break;
                }
            }
            sent += &stream.finish();

            assert_eq!(sent, text.split(&stop).next().unwrap());
            assert_eq!(stopped_by, text.contains(&stop).then_some(stop));
        }
    }

    #[test]
    fn invalid_bytes_are_replaced_at_once() {
        let mut stream = TextStream::new(Vec::new());
        assert_eq!(stream.push(b"a\xff").0, "a\u{fffd}");
        assert_eq!(stream.push(b"\xc3").0, "");
        assert_eq!(stream.push(b"b").0, "\u{fffd}b");
    }
}
