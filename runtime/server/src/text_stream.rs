//! Turns tokens' bytes into text that is safe to send: whole characters, and nothing that may begin a stop sequence.

pub struct TextStream {
    stops: Vec<String>,
    /// The start of a character.
    partial: Vec<u8>,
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
        self.partial.extend(bytes);
        let tail = self
            .partial
            .utf8_chunks()
            .last()
            .map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if may_complete { tail.len() } else { 0 };
        self.held += &String::from_utf8_lossy(self.partial.drain(..whole).as_slice());

        let found = self
            .stops
            .iter()
            .filter_map(|stop| Some((self.held.find(stop)?, stop)))
            .min();
        if let Some((at, stop)) = found {
            self.held.truncate(at);
            return (std::mem::take(&mut self.held), Some(stop.clone()));
        }
        let may_begin_stop = |&at: &usize| {
            self.stops
                .iter()
                .any(|stop| stop.starts_with(&self.held[at..]))
        };
        let safe = self
            .held
            .char_indices()
            .map(|(at, _)| at)
            .find(may_begin_stop)
            .unwrap_or(self.held.len());
        (self.held.drain(..safe).collect(), None)
    }

    /// What was held back for a stop sequence that never came. A character that was cut short is dropped.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cutting_gives_the_text_before_the_stop() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut word = |length| {
            (0..length)
                .map(|_| ['a', 'b', 'é', '🦀'][random.usize(..4)])
                .collect::<String>()
        };
        for round in 0..2000 {
            let (text, stop) = (word(20), word(round % 4 + 1));
            let (mut stream, mut sent) = (
                TextStream::new(vec![String::new(), stop.clone()]),
                String::new(),
            );
            let stopped = text.as_bytes().chunks(round % 5 + 1).find_map(|bytes| {
                let (text, stopped) = stream.push(bytes);
                sent += &text;
                stopped
            });
            assert_eq!(sent + &stream.finish(), text.split(&stop).next().unwrap());
            assert_eq!(stopped, text.contains(&stop).then_some(stop));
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
