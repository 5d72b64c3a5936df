package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"text/template"
	"text/template/parse"
	"time"
)

const (
	// maxTemplateBytes bounds the source, since the time to search its tree can grow with the square
	// of its size.
	maxTemplateBytes = 64 << 10
	maxTemplateLoops = 1_000_000
	maxTemplateTime  = 5 * time.Second
	// maxTemplateText is the most text that one rendering may pass through functions.
	maxTemplateText = 4 * maxBodyBytes
)

// A budget stops a template that would run or grow without end. Go has no limits of its own for
// templates, and a client can send one.
type budget struct {
	ctx      context.Context
	deadline time.Time
	loops    int
	text     int
	output   strings.Builder
}

func newBudget(ctx context.Context) *budget {
	return &budget{ctx: ctx, deadline: time.Now().Add(maxTemplateTime)}
}

// newTemplate has Ollama's functions. Those of Go's own that make text are replaced by counted ones.
func newTemplate(b *budget) *template.Template {
	return template.New("prompt").Option("missingkey=zero").Funcs(template.FuncMap{
		"currentDate":      func(...string) string { return dateDaysAgo(0) },
		"yesterdayDate":    func(...string) string { return dateDaysAgo(1) },
		"toTypeScriptType": typeScriptType,
		"json":             b.json,
		"printf":           b.printf,
		"print":            b.counted(fmt.Sprint),
		"println":          b.counted(fmt.Sprintln),
		"html":             b.counted(template.HTMLEscaper),
		"js":               b.counted(template.JSEscaper),
		"urlquery":         b.counted(template.URLQueryEscaper),
		"countLoop":        b.countLoop,
	})
}

func dateDaysAgo(days int) string {
	return time.Now().AddDate(0, 0, -days).Format(time.DateOnly)
}

// watchLoops calls countLoop at the start of each range's body, and of each template, since
// templates can call themselves.
func (b *budget) watchLoops(parsed *template.Template) {
	var bodies []*parse.ListNode
	for _, defined := range parsed.Templates() {
		bodies = append(bodies, defined.Root)
		for node := range descendants(defined.Root) {
			if loop, isLoop := node.(*parse.RangeNode); isLoop {
				bodies = append(bodies, loop.List)
			}
		}
	}

	call := template.Must(newTemplate(b).Parse("{{ countLoop }}")).Root.Nodes
	for _, body := range bodies {
		body.Nodes = slices.Concat(call, body.Nodes)
	}
}

func (b *budget) countLoop() (string, error) {
	b.loops++
	if b.loops > maxTemplateLoops || time.Now().After(b.deadline) {
		return "", errors.New("the template loops for too long")
	}
	return "", b.ctx.Err()
}

// spend is called before text is made, with the values that go into it and how often each may.
func (b *budget) spend(values []any, uses int) error {
	for _, value := range values {
		b.text += uses * len(fmt.Sprint(value))
		if b.text > maxTemplateText {
			return errors.New("the template makes too much text")
		}
	}
	return nil
}

func (b *budget) counted(function func(...any) string) func(...any) (string, error) {
	return func(values ...any) (string, error) {
		if err := b.spend(values, 1); err != nil {
			return "", err
		}
		return function(values...), nil
	}
}

func (b *budget) json(value any) (string, error) {
	if err := b.spend([]any{value}, 1); err != nil {
		return "", err
	}
	return toJSON(value), nil
}

// widePadding is a verb with a width or precision of 100 or more, or one that an argument gives.
var widePadding = regexp.MustCompile(`%[^a-zA-Z%]*(\d{3}|\*)`)

func (b *budget) printf(format string, values ...any) (string, error) {
	if widePadding.MatchString(format) {
		return "", errors.New("a width must be a number below 100")
	}
	verbs := strings.Count(format, "%")
	if err := b.spend(append(values, format), max(verbs, 1)); err != nil {
		return "", err
	}
	return fmt.Sprintf(format, values...), nil
}

// Write takes the template's output, and refuses more than the runtime would accept.
func (b *budget) Write(p []byte) (int, error) {
	if b.output.Len()+len(p) > maxBodyBytes {
		return 0, fmt.Errorf("the prompt is larger than %d MiB", maxBodyMiB)
	}
	return b.output.Write(p)
}
