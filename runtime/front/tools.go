package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
)

// A tool is what a Go template sees of one. It has the fields that Ollama keeps, in Ollama's order,
// so that the prompt is the same.
type tool struct {
	Type     string       `json:"type"`
	Items    any          `json:"items,omitempty"`
	Function toolFunction `json:"function"`
}

type toolFunction struct {
	Name        string         `json:"name"`
	Description string         `json:"description"`
	Parameters  toolParameters `json:"parameters"`
}

type toolParameters struct {
	Type       string         `json:"type"`
	Defs       any            `json:"$defs,omitempty"`
	Items      any            `json:"items,omitempty"`
	Required   []string       `json:"required,omitempty"`
	Properties toolProperties `json:"properties"`
}

type toolProperty struct {
	AnyOf       []toolProperty    `json:"anyOf,omitempty"`
	Type        propertyType      `json:"type,omitempty"`
	Items       any               `json:"items,omitempty"`
	Description string            `json:"description,omitempty"`
	Enum        []any             `json:"enum,omitempty"`
	Properties  *nestedProperties `json:"properties,omitempty"`
	Required    []string          `json:"required,omitempty"`
}

type toolCall struct {
	ID       string         `json:"id,omitempty"`
	Function calledFunction `json:"function"`
}

type calledFunction struct {
	Index     int           `json:"index"`
	Name      string        `json:"name"`
	Arguments toolArguments `json:"arguments"`
}

type (
	toolList       []tool
	toolProperties map[string]toolProperty
	// Numbers stay as they were written, since a float64 would round a long integer.
	toolArguments map[string]any
)

// A template prints these as JSON.

func (t toolList) String() string       { return toJSON(t) }
func (t tool) String() string           { return toJSON(t) }
func (t toolFunction) String() string   { return toJSON(t) }
func (t toolParameters) String() string { return toJSON(t) }
func (t toolProperties) String() string { return objectJSON(t) }
func (t toolArguments) String() string  { return objectJSON(t) }

func objectJSON[Value any](fields map[string]Value) string {
	if fields == nil {
		return "{}"
	}
	return toJSON(fields)
}

func (t *toolArguments) UnmarshalJSON(data []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return decoder.Decode((*map[string]any)(t))
}

// A propertyType is the name of a JSON type, or a list of them.
type propertyType []string

func (p *propertyType) UnmarshalJSON(data []byte) error {
	return (*stringList)(p).UnmarshalJSON(data)
}

func (p propertyType) MarshalJSON() ([]byte, error) {
	if len(p) == 1 {
		return json.Marshal(p[0])
	}
	return json.Marshal([]string(p))
}

func (p propertyType) String() string {
	if len(p) > 1 {
		return fmt.Sprint([]string(p))
	}
	return strings.Join(p, "")
}

// nestedProperties are those of an object within the parameters. Ollama sorts the outermost
// properties by name, and leaves these in the client's order.
type nestedProperties struct{ members []string }

func (n *nestedProperties) UnmarshalJSON(data []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	if opening, _ := decoder.Token(); opening != json.Delim('{') {
		return badRequest(`a tool's "properties" must be an object`)
	}
	for decoder.More() {
		name, _ := decoder.Token() // The caller has checked the syntax.
		var property toolProperty
		if err := decoder.Decode(&property); err != nil {
			return err
		}
		n.members = append(n.members, toJSON(name)+":"+toJSON(property))
	}
	return nil
}

func (n *nestedProperties) MarshalJSON() ([]byte, error) {
	return []byte("{" + strings.Join(n.members, ",") + "}"), nil
}

// typeScriptType is for templates that declare tools in TypeScript.
func typeScriptType(p toolProperty) string {
	var choices []string
	for _, choice := range p.AnyOf {
		choices = append(choices, typeScriptType(choice))
	}
	if len(choices) == 0 {
		for _, name := range p.Type {
			choices = append(choices, typeScriptName(name))
		}
	}
	if len(choices) == 0 {
		return "any"
	}
	return strings.Join(choices, " | ")
}

func typeScriptName(jsonType string) string {
	switch jsonType {
	case "string", "number", "boolean", "null":
		return jsonType
	case "integer":
		return "number"
	case "array":
		return "any[]"
	case "object":
		return "Record<string, any>"
	}
	return "any"
}
