package main

import (
	"context"
	"log/slog"
	"sort"
)

// renderToFit drops the oldest messages until the prompt fits the context, as Ollama does. System
// messages and the last message always stay.
func renderToFit(
	ctx context.Context, t chatTemplate, run *runner, c conversation,
) (rendered prompt, err error) {
	cut := newCutter(t, c)
	fitsFrom := func(start int) bool {
		rendered, err = t.render(ctx, run, cut.from(start))
		if err != nil {
			return false
		}
		var fits bool
		fits, err = run.hasRoomFor(ctx, rendered.Text)
		return fits
	}
	if fitsFrom(0) || err != nil {
		return rendered, err
	}

	starts := cut.possibleStarts()
	if len(starts) == 0 {
		return rendered, nil // The runtime refuses it, and says by how much it is too long.
	}
	warnOfDropping(run)
	// The last start is taken whether or not it fits, so it is left out of the search.
	first := sort.Search(len(starts)-1, func(i int) bool { return fitsFrom(starts[i]) })
	return t.render(ctx, run, cut.from(starts[first]))
}

func warnOfDropping(run *runner) {
	slog.Warn("dropping the start of a chat that outgrew its context; num_ctx raises that",
		"context", run.config.contextLength)
}

// A cutter knows where a conversation may be cut.
type cutter struct {
	conversation
	// needsQuestion is for Jinja templates, many of which refuse a chat that starts with an answer.
	needsQuestion bool
	lastQuestion  int
}

func newCutter(t chatTemplate, c conversation) cutter {
	_, isJinja := t.(jinjaTemplate)
	cut := cutter{conversation: c, needsQuestion: isJinja, lastQuestion: -1}
	for i, m := range c.messages {
		if m.Role == "user" {
			cut.lastQuestion = i
		}
	}
	return cut
}

func (c cutter) possibleStarts() []int {
	var starts []int
	for i, m := range c.messages {
		startsToolRound := m.Role == "assistant" && i > c.lastQuestion
		if i > 0 && (!c.needsQuestion || m.Role == "user" || startsToolRound) {
			starts = append(starts, i)
		}
	}
	return starts
}

// from leaves out the messages before start, except those that must stay.
func (c cutter) from(start int) conversation {
	shortened := c.conversation
	shortened.messages = nil
	for i, m := range c.messages {
		mustStay := m.Role == "system" || (c.needsQuestion && i == c.lastQuestion)
		if i >= start || mustStay {
			shortened.messages = append(shortened.messages, m)
		}
	}
	return shortened
}
