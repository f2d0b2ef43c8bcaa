//! Version 2: a request and its answer in one UDP datagram each, since a connection to each of
//! thousands of nodes takes too long.
//!
//! It only ever adds confirmations. Version 1 covers a lost datagram, a closed port and an older peer.

use serde::{Deserialize, Serialize};

use super::{Answer, MAX_BATCH, NodeName, Question, append_more};

/// This fits the smallest packet that IPv6 must carry.
pub const MAX_BYTES: usize = 1200;
/// As in QUIC, an answer is at most so many times the size of its request, so that a forged source
/// address is of little use for a flood.
const AMPLIFICATION: usize = 3;
const PREFIX: &str = "/peer/v2/drained?id=";
const ID_DIGITS: usize = 16;

/// What the answer must name and must fit.
#[derive(Clone, Copy, Debug)]
pub struct ReplyTo {
    id: u64,
    max_bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct WireAnswer {
    id: String,
    node: NodeName,
    /// Runs of indexes, each as its first and its last.
    confirmed: Vec<(usize, usize)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    vanished: Vec<NodeName>,
}

/// The text of as many of the questions as fit one request, and their number.
pub(crate) fn query(questions: &[Question]) -> (String, usize) {
    let mut query = String::new();
    let count = append_more(&mut query, questions, MAX_BYTES - PREFIX.len() - ID_DIGITS);
    (query, count)
}

/// A request with the text of an [`Action::SendDatagram`](crate::Action::SendDatagram). It is padded
/// to allow the longest answer.
pub fn request(id: u64, query: &str) -> Vec<u8> {
    let mut request = format!("{PREFIX}{id:0ID_DIGITS$x}{query}").into_bytes();
    request.resize(request.len().max(MAX_BYTES / AMPLIFICATION), b' ');
    request
}

/// `None` if it is malformed.
pub fn parse_request(datagram: &[u8]) -> Option<(ReplyTo, Vec<Question>)> {
    let text = str::from_utf8(datagram).ok()?.trim_end().strip_prefix(PREFIX)?;
    let (id, query) = text.split_once('&').unwrap_or((text, ""));
    let id = u64::from_str_radix(id, 16).ok()?;
    let max_bytes = MAX_BYTES.min(AMPLIFICATION * datagram.len());
    Some((ReplyTo { id, max_bytes }, super::parse(query)?))
}

/// `None` if it would be too long.
pub fn answer(to: ReplyTo, Answer { node, confirmed, vanished }: Answer) -> Option<Vec<u8>> {
    let runs = confirmed.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1]));
    let id = format!("{:0ID_DIGITS$x}", to.id);
    let answer = WireAnswer { id, node, confirmed: runs.collect(), vanished };
    serde_json::to_vec(&answer).ok().filter(|it| it.len() <= to.max_bytes)
}

/// An answer with its request's ID; `None` if it is malformed.
pub fn parse_answer(datagram: &[u8]) -> Option<(u64, Answer)> {
    let WireAnswer { id, node, confirmed, vanished } = serde_json::from_slice(datagram).ok()?;
    let confirmed = confirmed.into_iter().flat_map(|(first, last)| first..=last).take(MAX_BATCH);
    Some((
        u64::from_str_radix(&id, 16).ok()?,
        Answer { node, confirmed: confirmed.collect(), vanished },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn questions(count: u16) -> Vec<Question> {
        let text = |it| format!("7,shop/web,[fd00::{}]:{}", 1 + it / 10, 80 + it % 10);
        (0..count).map(|it| Question::parse(&text(it)).unwrap()).collect()
    }

    #[test]
    fn version_2_stays_as_it_is() {
        let request = request(0xab, &query(&questions(2)).0);
        let text =
            "/peer/v2/drained?id=00000000000000ab&more=7%2Cshop%2Fweb%2C%5Bfd00%3A%3A1%5D%3A80,81";
        assert_eq!(str::from_utf8(&request).unwrap(), format!("{text:400}"));
        let (to, parsed) = parse_request(&request).unwrap();
        assert_eq!(parsed, questions(2));

        let sent = || Answer { node: "a".into(), confirmed: vec![0, 1, 2, 4], vanished: vec![] };
        let text = r#"{"id":"00000000000000ab","node":"a","confirmed":[[0,2],[4,4]]}"#;
        assert_eq!(answer(to, sent()).unwrap(), text.as_bytes());
        assert_eq!(parse_answer(text.as_bytes()), Some((0xab, sent())));
    }

    #[test]
    fn a_request_has_the_questions_that_fit() {
        let (all, (text, count)) = (questions(500), query(&questions(500)));
        let request = request(u64::MAX, &text);
        assert!((MAX_BYTES - 60..=MAX_BYTES).contains(&request.len()));
        assert_eq!(parse_request(&request).unwrap().1, all[..count]);
    }

    #[test]
    fn no_datagram_gets_much_more_than_it_cost() {
        let vanished = || Vec::from_iter((0..16).map(|it| format!("{it:060}").into()));
        let long = || Answer { node: "a".into(), confirmed: vec![], vanished: vanished() };
        let is_answered = |it: &[u8]| answer(parse_request(it).unwrap().0, long()).is_some();
        assert!(is_answered(&request(1, "")) && !is_answered(b"/peer/v2/drained?id=1"));

        let endless = br#"{"id":"1","node":"a","confirmed":[[0,18446744073709551615]]}"#;
        assert_eq!(parse_answer(endless).unwrap().1.confirmed.len(), MAX_BATCH);
        assert!(parse_request(endless).is_none());
    }
}
